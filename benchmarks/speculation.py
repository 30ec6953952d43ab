"""Baton with each drafter beside Baton without one, over HTTP, alternating prompt by prompt.

python -m benchmarks.speculation --model-path M --drafter NGRAM --drafter EAGLE3=DIR
"""

import asyncio
from contextlib import ExitStack
from typing import Any

from benchmarks.servers import Server, baton, parser_for, serving, stream_all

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


async def run(server: Server, bodies: list[dict[str, Any]]) -> tuple[int, float, list[str]]:
    """Tokens, seconds and texts. One stream is timed from its first token, several from when they were sent."""
    runs = await stream_all(f"{server.url}/v1/chat/completions", bodies)
    if len(runs) == 1:
        return runs[0].tokens - 1, runs[0].last - runs[0].first, [runs[0].text]
    seconds = max(each.last for each in runs) - min(each.sent for each in runs)
    return sum(each.tokens for each in runs), seconds, [each.text for each in runs]


def drafter_flags(spelling: str) -> list[str]:
    algorithm, _, path = spelling.partition("=")
    flags = ["--enable-multi-layer-eagle"] if algorithm == "MULTI" else []
    flags += ["--speculative-algorithm", "EAGLE" if algorithm == "MULTI" else algorithm]
    return [*flags, "--speculative-draft-model-path", path] if path else flags


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--drafter", action="append", required=True, help="ALGORITHM or ALGORITHM=PATH; MULTI=PATH")
    parser.add_argument("--temperature", type=float, action="append")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=4, help="of each kind; with several streams, rounds")
    options, flags = parser.parse_known_args()
    everything = [prompt for prompts in PROMPTS.values() for prompt in prompts]
    batches = {kind: [[prompt] for prompt in prompts[: options.prompts]] for kind, prompts in PROMPTS.items()}
    if options.streams > 1:
        batches = {"mixed": [(everything * options.streams)[: options.streams]] * options.prompts}
    rounds = [(kind, batch) for kind in batches for batch in batches[kind]]
    with ExitStack() as stack:
        common = baton(options.model_path, "--max-total-tokens", "16384", "--disable-radix-cache", *flags)
        servers = {"none": stack.enter_context(serving(common))}
        servers |= {name: stack.enter_context(serving([*common, *drafter_flags(name)])) for name in options.drafter}
        print("| Drafter | Temperature | Prompts | Tokens/s | Ratio | Accepted length |\n|---|---|---|---|---|---|")
        for temperature in options.temperature or [0]:
            totals = {(name, kind): [0.0, 0.0, 0.0] for name in servers for kind in (*batches, "all")}
            for kind, batch in rounds:
                fixed = {"temperature": temperature, "max_tokens": 256}
                bodies = [
                    {"messages": [{"role": "user", "content": prompt}], "seed": seed, **fixed}
                    for seed, prompt in enumerate(batch)
                ]
                replies = set()
                for name, server in servers.items():
                    before = server.counter("baton_spec_accepted_tokens_total")
                    tokens, seconds, texts = asyncio.run(run(server, bodies))
                    accepted = server.counter("baton_spec_accepted_tokens_total") - before
                    replies.add(tuple(texts))
                    for total in (totals[name, kind], totals[name, "all"]):
                        total[:] = total[0] + tokens, total[1] + seconds, total[2] + accepted
                assert len(replies) == 1, "a drafter changed a reply"
            for (name, kind), (count, elapsed, accepted) in totals.items():
                ratio, length = totals["none", kind][1] / elapsed, count / (count - accepted)
                figures = f"{count / elapsed:.1f} | {ratio:.2f}× | {length:.2f}"
                print(f"| {name} | {temperature:g} | {kind} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
