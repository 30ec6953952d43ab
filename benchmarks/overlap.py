"""The device's idle time between steps, and tokens/s, with the overlap on and off in alternating rounds.

The device has one thread, so that a core is free for the host. Other flags go to `baton serve`.

python -m benchmarks.overlap
"""

import time
from functools import partial
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.rounds import header, ratio, row, take_turns
from benchmarks.servers import Server, baton, parser_for, serving_all
from benchmarks.speculation import PROMPTS, drafter_flags, generate
from benchmarks.streams import (
    GREEDY,
    user_says,
)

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


def measure(streams: int, server: Server, _: int) -> Round:
    prompts = [prompt for each in PROMPTS.values() for prompt in each] * streams
    bodies = [GREEDY | {"messages": user_says(prompt), "max_tokens": TOKENS[streams]} for prompt in prompts[:streams]]
    before, began = read(server), time.perf_counter()
    tokens, seconds, texts = generate(server, bodies)
    whole = time.perf_counter() - began
    spent = Reading(*(later - earlier for earlier, later in zip(before, read(server), strict=True)))
    return Round(spent._replace(seconds=whole), tokens / seconds, texts)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument(
        "--drafter",
        action="append",
        help="none, ALGORITHM or ALGORITHM=PATH. Default: none, NGRAM, and the model drafting for itself",
    )
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    header("Drafter", "Streams", "Idle, on", "off", "Tokens/s, on", "off", "On over off (range)", "Host CPU a step, on")
    for drafter in options.drafter or ["none", "NGRAM", f"STANDALONE={options.model_path}"]:
        drafting = [] if drafter == "none" else [*drafter_flags(drafter), "--speculative-num-steps", "2"]
        command = baton(options.model_path, *FLAGS, *drafting, *flags)
        with serving_all(command, [*command, "--disable-overlap-schedule"]) as servers:
            for streams in TOKENS:
                on, off = take_turns(servers, partial(measure, streams), options.rounds, warm_up=True).values()
                assert all(each.texts == on[0].texts for each in on + off), "the overlap changed a reply"
                row(drafter.partition("=")[0], streams, *_figures(on, off))


def _figures(on: list[Round], off: list[Round]) -> list[str]:
    totals = [Reading(*map(sum, zip(*(each.spent for each in rounds), strict=True))) for rounds in (on, off)]
    speeds = [[each.tokens_per_second for each in rounds] for rounds in (on, off)]
    return [
        *(f"{total.idle_seconds / total.seconds:.2%}" for total in totals),
        *(f"{median(each):.1f}" for each in speeds),
        ratio(*speeds),
        f"{1000 * totals[0].host_seconds / totals[0].steps:.1f} ms",
    ]


if __name__ == "__main__":
    main()
