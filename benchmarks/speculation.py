"""Baton with each drafter beside Baton without one, over HTTP, alternating prompt by prompt.

python -m benchmarks.speculation --model-path M --drafter NGRAM --drafter EAGLE3=DIR

For a Llama model, the path `random` makes a useless STANDALONE, EAGLE3, MULTI or DFLASH drafter of a usual size.
"""

import asyncio
import json
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.servers import Server, baton, parser_for, serving, stream_all
from engine.weights.files import model_folder

PROMPTS = {
    "chat": [
        "My sister is moving to Lisbon next spring. What should she sort out before she leaves?",
        "Why do onions make people cry, and is there any way to avoid it?",
        "Write a friendly note asking my neighbour to keep an eye on my greenhouse for a week.",
        "What is the difference between a comet and an asteroid?",
    ],
    "code": [
        "Write a Python function that merges overlapping intervals, with a docstring and an example.",
        "Show me a JavaScript class for a bank account that refuses overdrafts.",
        "Write a Python script that prints the ten largest files under a folder.",
        "How do I read a CSV file in Python and average one column for each value of another?",
    ],
    "maths": [
        "A cyclist rides 45 km at 18 km/h and returns at 30 km/h. What is her average speed? Show your steps.",
        "Solve 3x^2 - 10x + 8 = 0 and check both roots.",
        "A jar has 7 red and 5 green marbles. Two are drawn. What is the chance that both are green? Explain.",
        "Prove that the sum of the first n odd numbers is n squared.",
    ],
}


async def run(server: Server, bodies: list[dict[str, Any]], with_prefill: bool = False) -> tuple[int, float, list[str]]:
    """Tokens, seconds and texts. By default one stream is timed from its first token, several from their sending."""
    runs = await stream_all(f"{server.url}/v1/chat/completions", bodies)
    if len(runs) == 1 and not with_prefill:
        return runs[0].tokens - 1, runs[0].last - runs[0].first, [runs[0].text]
    seconds = max(each.last for each in runs) - min(each.sent for each in runs)
    return sum(each.tokens for each in runs), seconds, [each.text for each in runs]


def drafter_flags(spelling: str) -> list[str]:
    algorithm, _, path = spelling.partition("=")
    flags = ["--enable-multi-layer-eagle"] if algorithm == "MULTI" else []
    flags += ["--speculative-algorithm", "EAGLE" if algorithm == "MULTI" else algorithm]
    return [*flags, "--speculative-draft-model-path", path] if path else flags


def write_useless(algorithm: str, model: str, folder: Path) -> None:
    """STANDALONE has an eighth of the model's layers, DFLASH five, and the others one."""
    import torch
    from safetensors.torch import save_file

    config = json.loads((model_folder(model) / "config.json").read_text())
    width, inner, depth = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    head_dim = width // config["num_attention_heads"]
    keys = head_dim * config["num_key_value_heads"]

    def blocks(prefixes: list[str], inputs: int = width, **extra: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = {
            f"self_attn.{name}_proj": (rows, inputs) for name, rows in zip("qkv", (width, keys, keys), strict=True)
        }
        shapes |= {"self_attn.o_proj": (width, width), "mlp.down_proj": (width, inner)}
        shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
        norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        return {prefix + name: shape for prefix in prefixes for name, shape in (shapes | norms | extra).items()}

    if algorithm == "STANDALONE":
        config |= {"num_hidden_layers": -(-depth // 8), "tie_word_embeddings": True}
        shapes = blocks([f"model.layers.{index}." for index in range(config["num_hidden_layers"])])
        shapes |= {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    elif algorithm == "EAGLE3":
        config |= {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
        shapes = blocks(["midlayer."], 2 * width, hidden_norm=(width,)) | {"fc": (width, 3 * width), "norm": (width,)}
    elif algorithm == "MULTI":
        config |= {"num_nextn_predict_layers": 1}
        norms = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
        shapes = blocks([f"model.layers.{depth}."], width, eh_proj=(width, 2 * width), **norms)
    else:
        taps = {"mask_token_id": 0, "target_layer_ids": [1 + index * (depth - 4) // 4 for index in range(5)]}
        config |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"], "num_hidden_layers": 5}
        config |= {"head_dim": head_dim, "block_size": 16, "num_target_layers": depth, "dflash_config": taps}
        norms = dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_dim,))
        shapes = blocks([f"layers.{index}." for index in range(5)], width, **norms)
        shapes |= {"fc": (width, 5 * width), "norm": (width,), "hidden_norm": (width,)}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": (torch.randn(shape) / shape[-1] ** 0.5).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--drafter", action="append", required=True, help="ALGORITHM or ALGORITHM=PATH; MULTI=PATH")
    parser.add_argument("--temperature", type=float, action="append")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=4, help="of each kind; with several streams, rounds")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--filler", type=int, default=0, help="words before each prompt, whose prefill is then timed")
    options, flags = parser.parse_known_args()
    everything = [prompt for prompts in PROMPTS.values() for prompt in prompts]
    filler = "".join(f"{word} " for word in islice(cycle(" ".join(everything).split()), options.filler))
    batches = {kind: [[each] for each in islice(cycle(prompts), options.prompts)] for kind, prompts in PROMPTS.items()}
    if options.streams > 1:
        batches = {"mixed": [(everything * options.streams)[: options.streams]] * options.prompts}
    rounds = [(kind, batch) for kind in batches for batch in batches[kind]]
    with ExitStack() as stack:
        common = baton(options.model_path, "--max-total-tokens", "16384", "--disable-radix-cache", *flags)
        servers = {"none": stack.enter_context(serving(common))}
        for name in options.drafter:
            algorithm, _, path = name.partition("=")
            if path == "random":
                write_useless(algorithm, options.model_path, Path(path := stack.enter_context(TemporaryDirectory())))
            servers[name] = stack.enter_context(serving([*common, *drafter_flags(f"{algorithm}={path}")]))
        print("| Drafter | Temperature | Prompts | Tokens/s | Ratio | Median of rounds | Accepted length |")
        print("|---" * 7 + "|")
        for temperature in options.temperature or [0]:
            # Tokens, seconds and accepted drafts, for each round.
            scores: dict[tuple[str, str], list[tuple[int, float, float]]]
            scores = {(name, kind): [] for name in servers for kind in (*batches, "all")}
            for number, (kind, batch) in enumerate(rounds):
                fixed = {"temperature": temperature, "max_tokens": options.max_tokens}
                bodies = [
                    {"messages": [{"role": "user", "content": filler + prompt}], "seed": seed, **fixed}
                    for seed, prompt in enumerate(batch)
                ]
                replies = set()
                for name, server in list(servers.items())[:: -1 if number % 2 else 1]:
                    before = server.counter("baton_spec_accepted_tokens_total")
                    tokens, seconds, texts = asyncio.run(run(server, bodies, bool(filler)))
                    accepted = server.counter("baton_spec_accepted_tokens_total") - before
                    replies.add(tuple(texts))
                    for each in (kind, "all"):
                        scores[name, each].append((tokens, seconds, accepted))
                assert len(replies) == 1, "a drafter changed a reply"
            for (name, kind), own in scores.items():
                count, elapsed, accepted = map(sum, zip(*own, strict=True))
                plain = [seconds for _, seconds, _ in scores["none", kind]]
                typical = median(theirs / ours for theirs, (_, ours, _) in zip(plain, own, strict=True))
                figures = f"{count / elapsed:.1f} | {sum(plain) / elapsed:.3f}× | {typical:.3f}×"
                print(
                    f"| {name} | {temperature:g} | {kind} | {figures} | {count / (count - accepted):.2f} |", flush=True
                )


if __name__ == "__main__":
    main()
