"""From how many tokens a prompt is worth sending to a prefill worker: the measurement behind --local-prefill-tokens.

Four streams run while one prompt arrives. It waits for its first token, and they wait through their longest gap.
The default is about the longest prompt whose local prefill does not double that gap.

python -m benchmarks.local_prefill
"""

import asyncio
import random
import time
from itertools import pairwise
from statistics import median

import aiohttp

from benchmarks.servers import Server, baton, note_arrivals, parser_for, serving, stream

LENGTHS, STREAMS, PROMPTS = (17, 33, 49, 65, 97, 129, 257, 513), 4, 3


async def measure(server: Server, length: int, seed: int) -> list[tuple[float, float]]:
    """For each prompt: milliseconds to its first token, and the running streams' longest gap meanwhile."""
    rng, url, results = random.Random(f"{length}/{seed}"), f"{server.url}/v1/completions", []
    bodies = [{"prompt": [1000 + number], "max_tokens": 4000, "ignore_eos": True} for number in range(STREAMS)]
    arrivals: list[float] = []  # of the first stream
    async with aiohttp.ClientSession() as session:
        beside = (note_arrivals(session, url, body, arrivals if body is bodies[0] else []) for body in bodies)
        running = list(map(asyncio.create_task, beside))
        await asyncio.sleep(0.2)
        for _ in range(PROMPTS):
            first = len(arrivals) - 1
            timing = await stream(session, url, {"prompt": rng.choices(range(1000, 40000), k=length), "max_tokens": 1})
            await asyncio.sleep(0.05)
            gap = max(later - earlier for earlier, later in pairwise(arrivals[first:]))
            results.append((1000 * (timing.first - timing.sent), 1000 * gap))
        for task in running:
            task.cancel()
    return results


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    command = baton(options.model_path, *flags, "--local-prefill-tokens")
    with serving([*command, "1000000"]) as local, serving([*command, "0"]) as remote:
        print("| Tokens | First token, local | remote | Longest gap, local | remote | Gap, local over remote |")
        print("|---|---|---|---|---|---|")
        for length in LENGTHS:
            samples: dict[Server, list[tuple[float, float]]] = {local: [], remote: []}
            for seed in range(options.rounds):
                for server in (local, remote) if seed % 2 else (remote, local):
                    time.sleep(0.1)
                    samples[server] += asyncio.run(measure(server, length, seed))
            (here, gap_here), (there, gap_there) = (map(median, zip(*each, strict=True)) for each in samples.values())
            ratio = gap_here / gap_there
            print(
                f"| {length} | {here:.0f} | {there:.0f} | {gap_here:.0f} | {gap_there:.0f} | {ratio:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
