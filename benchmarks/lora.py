"""What LoRA costs: 16 streams on 8 adapters of rank 16 on every linear layer, and on the base model, in turn.

python -m benchmarks.lora [--adapters 8] [--rank 16] [--streams 16] [flags for baton serve]
"""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.servers import Server, baton, parser_for, serving, stream_all
from engine.weights.files import model_folder
from tests.adapters import plain_adapter


def measure(server: Server, options: argparse.Namespace, names: list[str | None], seed: int) -> tuple[float, float]:
    """Tokens a second, from the first request and from the last first token on. Each round has prompts of its own."""
    rng = random.Random(seed)
    fixed = {"max_tokens": options.tokens_out, "temperature": 0, "ignore_eos": True}
    prompts = [rng.choices(range(1000, 40000), k=options.tokens_in) for _ in range(options.streams)]
    bodies = [{"prompt": each, "lora_path": names[at % len(names)], **fixed} for at, each in enumerate(prompts)]
    timings = asyncio.run(stream_all(f"{server.url}/v1/completions", bodies))
    assert {each.tokens for each in timings} == {options.tokens_out}
    tokens, end = options.streams * options.tokens_out, max(each.last for each in timings)
    decoded = options.streams * (options.tokens_out - 1) / (end - max(each.first for each in timings))
    return tokens / (end - min(each.sent for each in timings)), decoded


def main() -> None:
    parser = parser_for(__doc__)
    for flag, default in {"adapters": 8, "rank": 16, "streams": 16, "tokens-in": 32, "tokens-out": 64}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--rounds", type=int, default=7)
    options, flags = parser.parse_known_args()
    names: list[str | None] = [f"adapter-{seed}" for seed in range(options.adapters)]
    kinds: dict[str, list[str | None]] = {"base model": [None], f"{len(names)} adapters": names}
    with tempfile.TemporaryDirectory() as work, serving(baton(options.model_path, *flags)) as server:
        for seed, name in enumerate(names):
            folder = plain_adapter(model_folder(options.model_path), Path(work), seed, options.rank, size=0.01)
            server.call("/load_lora_adapter", lora_name=name, lora_path=str(folder))
        measure(server, argparse.Namespace(**vars(options) | {"tokens_out": 2}), names, -1)  # it fills the slots
        rounds = []
        for turn in range(options.rounds):
            order = list(kinds)[:: 1 if turn % 2 else -1]
            rounds.append({kind: measure(server, options, kinds[kind], turn) for kind in order})
    print("| Streams on | Tokens a second | Ratio (range) | While all decode | Ratio (range) |")
    print("|---" * 5 + "|")
    for kind in kinds:
        cells = []
        for column in range(2):
            ratios = [each[kind][column] / each["base model"][column] for each in rounds]
            cells.append(f"{median(each[kind][column] for each in rounds):,.0f}")
            cells.append(f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"| {kind} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
