"""Baton with each drafter beside Baton without one, over HTTP, alternating prompt by prompt.

python -m benchmarks.speculation --model-path M --drafter NGRAM --drafter EAGLE3=DIR

For a Llama model, the path `random` makes a useless STANDALONE, EAGLE3, MULTI or DFLASH drafter of a usual size.
"""

import json
from contextlib import ExitStack
from itertools import cycle, islice, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.rounds import header, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.streams import Body, elapsed, stream_all, user_says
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
_ACCEPTED = "baton_spec_accepted_tokens_total"


class Score(NamedTuple):
    tokens: int
    seconds: float
    accepted: float  # drafts


def generate(server: Server, bodies: list[Body], with_prefill: bool = False) -> tuple[int, float, list[str]]:
    """Tokens, seconds and texts. By default one stream is timed from its first token, several from their sending."""
    runs = stream_all(server, bodies)
    if len(runs) == 1 and not with_prefill:
        return runs[0].tokens - 1, runs[0].last - runs[0].first, [runs[0].text]
    return sum(each.tokens for each in runs), elapsed(runs), [each.text for each in runs]


def drafter_flags(spelling: str) -> list[str]:
    algorithm, _, path = spelling.partition("=")
    flags = ["--enable-multi-layer-eagle"] if algorithm == "MULTI" else []
    flags += ["--speculative-algorithm", "EAGLE" if algorithm == "MULTI" else algorithm]
    return [*flags, "--speculative-draft-model-path", path] if path else flags


def write_useless(algorithm: str, model: str, folder: Path) -> None:
    """STANDALONE has an eighth of the model's layers, DFLASH five, and the others one."""
    from benchmarks.random_model import block_shapes, write_random_model  # torch, which no client needs

    config = json.loads((model_folder(model) / "config.json").read_text())
    width, depth = config["hidden_size"], config["num_hidden_layers"]
    head_dim = width // config["num_attention_heads"]

    def named(prefix: str, *norms: str, **matrices: int) -> dict[str, tuple[int, ...]]:
        """Each matrix reads so many hidden states."""
        shapes = {name: (width, states * width) for name, states in matrices.items()}
        return {f"{prefix}{name}.weight": shapes.get(name, (width,)) for name in (*norms, *matrices)}

    if algorithm == "STANDALONE":
        config |= {"num_hidden_layers": -(-depth // 8), "tie_word_embeddings": True}
        shapes = {}
    elif algorithm == "EAGLE3":
        config |= {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLMEagle3"]}
        shapes = block_shapes(config, "midlayer.", 2 * width) | named("", "norm", "midlayer.hidden_norm", fc=3)
    elif algorithm == "MULTI":
        config, at = config | {"num_nextn_predict_layers": 1}, f"model.layers.{depth}."
        shapes = block_shapes(config, at, width) | named(at, "enorm", "hnorm", "shared_head.norm", eh_proj=2)
    else:
        taps = {"mask_token_id": 0, "target_layer_ids": [1 + index * (depth - 4) // 4 for index in range(5)]}
        config |= {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "num_target_layers": depth}
        config |= {"model_type": "qwen3", "head_dim": head_dim, "block_size": 16, "dflash_config": taps}
        shapes = named("", "norm", "hidden_norm", fc=5)
        for at in (f"layers.{index}." for index in range(5)):
            shapes |= block_shapes(config, at, width) | {f"{at}self_attn.{x}_norm.weight": (head_dim,) for x in "qk"}
    write_random_model(folder, config, shapes)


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
        header("Drafter", "Temperature", "Prompts", "Tokens/s", "Ratio", "Median of rounds", "Accepted length")
        for temperature in options.temperature or [0]:
            fixed = {"temperature": temperature, "max_tokens": options.max_tokens}
            bodies = [
                [{"messages": user_says(filler + prompt), "seed": seed, **fixed} for seed, prompt in enumerate(batch)]
                for _, batch in rounds
            ]
            scores = race(servers, bodies, bool(filler))
            for name, kind in product(servers, (*batches, "all")):
                chosen = [number for number, (each, _) in enumerate(rounds) if kind in (each, "all")]
                own, plain = ([scores[side][number] for number in chosen] for side in (name, "none"))
                row(name, f"{temperature:g}", kind, *_figures(own, plain))


def race(servers: dict[str, Server], rounds: list[list[Body]], with_prefill: bool) -> dict[str, list[Score]]:
    replies: dict[int, list[str]] = {}

    def measure(name: str, number: int) -> Score:
        before = servers[name].counter(_ACCEPTED)
        tokens, seconds, texts = generate(servers[name], rounds[number], with_prefill)
        assert replies.setdefault(number, texts) == texts, "a drafter changed a reply"
        return Score(tokens, seconds, servers[name].counter(_ACCEPTED) - before)

    return take_turns(servers, measure, len(rounds))


def _figures(own: list[Score], plain: list[Score]) -> list[str]:
    tokens, seconds, accepted = map(sum, zip(*own, strict=True))
    typical = median(theirs.seconds / ours.seconds for theirs, ours in zip(plain, own, strict=True))
    speed, overall = tokens / seconds, sum(each.seconds for each in plain) / seconds
    return [f"{speed:.1f}", f"{overall:.3f}×", f"{typical:.3f}×", f"{tokens / (tokens - accepted):.2f}"]


if __name__ == "__main__":
    main()
