"""The device's idle time between steps, and tokens/s, with the overlap on and off in alternating rounds.

The device has one thread, so that a core is free for the host. Other flags go to `baton serve`.

python -m benchmarks.overlap
"""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.servers import Server, baton, parser_for, serving
from benchmarks.speculation import PROMPTS, drafter_flags, run

TOKENS = {1: 48, 16: 12}  # in each reply, by the number of streams
FLAGS = ("--prefill-workers", "0", "--threads", "1", "--max-total-tokens", "8192")


class Reading(NamedTuple):
    seconds: float
    idle_seconds: float
    host_seconds: float  # of CPU, on the worker's main thread
    steps: float


class Round(NamedTuple):
    spent: Reading
    tokens_per_second: float
    texts: list[str]


def read(server: Server) -> Reading:
    (worker,) = server.workers()
    thread = next(each for each in psutil.Process(worker["pid"]).threads() if each.id == worker["pid"])
    idle, steps = server.counter("baton_device_idle_seconds_total"), server.counter("baton_steps_total")
    return Reading(0.0, idle, thread.user_time + thread.system_time, steps)


def measure(server: Server, streams: int) -> Round:
    prompts = [prompt for each in PROMPTS.values() for prompt in each] * streams
    fixed = {"temperature": 0, "max_tokens": TOKENS[streams], "ignore_eos": True}
    bodies = [{"messages": [{"role": "user", "content": prompt}], **fixed} for prompt in prompts[:streams]]
    before, began = read(server), time.perf_counter()
    tokens, seconds, texts = asyncio.run(run(server, bodies))
    elapsed = time.perf_counter() - began
    spent = Reading(*(later - earlier for earlier, later in zip(before, read(server), strict=True)))
    return Round(spent._replace(seconds=elapsed), tokens / seconds, texts)


@contextmanager
def on_and_off(command: list[str]) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            launches = [serving(command), serving([*command, "--disable-overlap-schedule"])]
            servers = list(pool.map(stack.enter_context, launches))
        yield servers


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--drafter",
        action="append",
        help="none, ALGORITHM or ALGORITHM=PATH. Default: none, NGRAM, and the model drafting for itself",
    )
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    print("| Drafter | Streams | Idle, on | off | Tokens/s, on | off | On over off (range) | Host CPU a step, on |")
    print("|---|---|---|---|---|---|---|---|")
    for drafter in options.drafter or ["none", "NGRAM", f"STANDALONE={options.model_path}"]:
        drafting = [] if drafter == "none" else [*drafter_flags(drafter), "--speculative-num-steps", "2"]
        with on_and_off(baton(options.model_path, *FLAGS, *drafting, *flags)) as servers:
            for streams in TOKENS:
                rounds: dict[Server, list[Round]] = {server: [] for server in servers}
                for number in range(1 + options.rounds):  # the first only puts the prompts in the cache
                    for server in servers[:: -1 if number % 2 else 1]:
                        rounds[server].append(measure(server, streams))
                on, off = (each[1:] for each in rounds.values())
                assert all(each.texts == on[0].texts for each in on + off), "the overlap changed a reply"
                print(f"| {drafter.partition('=')[0]} | {streams} | {_figures(on, off)} |", flush=True)


def _figures(on: list[Round], off: list[Round]) -> str:
    totals = [Reading(*map(sum, zip(*(each.spent for each in rounds), strict=True))) for rounds in (on, off)]
    ratios = [ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in zip(on, off, strict=True)]
    return " | ".join(
        [
            *(f"{total.idle_seconds / total.seconds:.2%}" for total in totals),
            *(f"{median(each.tokens_per_second for each in rounds):.1f}" for rounds in (on, off)),
            f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{1000 * totals[0].host_seconds / totals[0].steps:.1f} ms",
        ]
    )


if __name__ == "__main__":
    main()
