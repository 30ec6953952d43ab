"""From how many tokens a prompt is worth sending to a prefill worker: the measurement behind --local-prefill-tokens.

Four streams run while one prompt arrives. It waits for its first token, and they wait through their longest gap.
A local prefill shortens the first wait and lengthens the second.

python -m benchmarks.local_prefill
"""

import asyncio
import random
from itertools import chain, pairwise
from statistics import median

from baton.bench.client import open_session
from benchmarks.rounds import header, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving_all
from benchmarks.streams import beside, random_prompt, stream

LENGTHS, STREAMS, PROMPTS = (17, 33, 49, 65, 97, 129, 257, 513), 4, 3


async def measure(server: Server, length: int, seed: int) -> list[tuple[float, float]]:
    """For each prompt: milliseconds to its first token, and the first running stream's longest gap meanwhile."""
    rng, results = random.Random(f"{length}/{seed}"), []
    bodies = [{"prompt": [1000 + number], "max_tokens": 4000, "ignore_eos": True} for number in range(STREAMS)]
    await asyncio.sleep(0.1)  # for the last round's streams to end
    async with open_session() as session, beside(session, server, bodies) as streams:
        running = streams[0]
        for _ in range(PROMPTS):
            first = len(running.times) - 1
            timing = await stream(session, server, {"prompt": random_prompt(rng, length), "max_tokens": 1})
            await asyncio.sleep(0.05)
            gap = max(later - earlier for earlier, later in pairwise(running.times[first:]))
            results.append((1000 * (timing.first - timing.sent), 1000 * gap))
    return results


def medians(servers: list[Server], length: int, rounds: int) -> list[list[float]]:
    found = take_turns(servers, lambda server, seed: asyncio.run(measure(server, length, seed)), rounds)
    return [list(map(median, zip(*chain(*each), strict=True))) for each in found.values()]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    command = baton(options.model_path, *flags, "--local-prefill-tokens")
    with serving_all([*command, "1000000"], [*command, "0"]) as servers:
        header("Tokens", "First token, local", "remote", "Longest gap, local", "remote", "Gap, local over remote")
        for length in LENGTHS:
            (here, gap_here), (there, gap_there) = medians(servers, length, options.rounds)
            row(length, *map(round, (here, there, gap_here, gap_there)), f"{gap_here / gap_there:.2f}")


if __name__ == "__main__":
    main()
