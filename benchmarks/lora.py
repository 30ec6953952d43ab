"""What LoRA costs: 16 streams on 8 adapters of rank 16 on every linear layer, and on the base model, in turn.

python -m benchmarks.lora [--adapters 8] [--rank 16] [--streams 16] [flags for baton serve]
"""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.streams import (
    GREEDY,
    random_prompt,
    stream_all,
    throughput,
)
from engine.weights.files import model_folder
from tests.adapters import plain_adapter


def measure(server: Server, options: argparse.Namespace, names: list[str | None], seed: int) -> tuple[float, float]:
    """Tokens a second, from the first request and from the last first token on. Each round has prompts of its own."""
    rng = random.Random(seed)
    fixed = GREEDY | {"max_tokens": options.tokens_out}
    prompts = [random_prompt(rng, options.tokens_in) for _ in range(options.streams)]
    bodies = [{"prompt": each, "lora_path": names[at % len(names)], **fixed} for at, each in enumerate(prompts)]
    timings = stream_all(server, bodies)
    start, end = max(each.first for each in timings), max(each.last for each in timings)
    decoded = sum(count for each in timings for time, count in each.bursts if time > start)
    return throughput(timings), decoded / (end - start)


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
        rounds = take_turns(kinds, lambda kind, seed: measure(server, options, kinds[kind], seed), options.rounds)
    header("Streams on", "Tokens a second", "Ratio (range)", "While all decode", "Ratio (range)")
    base = list(zip(*rounds["base model"], strict=True))
    for kind, figures in rounds.items():
        columns = zip(zip(*figures, strict=True), base, strict=True)
        row(kind, *(cell for ours, theirs in columns for cell in (f"{median(ours):,.0f}", ratio(ours, theirs))))


if __name__ == "__main__":
    main()
