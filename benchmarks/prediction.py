"""`baton predict` against real runs, with each worker pinned to a core. It needs Linux, two cores and a quiet machine.

python -m benchmarks.prediction

A prediction is for a machine that does nothing else. So a real run is repeated if other programs took over 5% of a
core meanwhile, and the least disturbed of up to three counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from operator import sub
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from baton.plan.cost import interpolate, read_costs
from benchmarks.rounds import header, row
from benchmarks.servers import BATON, Server, cpu_seconds, parser_for, serving, wait_for

# Each with its number of requests. In a short run the opening wave and the last request weigh too much, and the median
# first token jumps between those of a local prefill and a remote one.
LOADS = {
    "Closed loop": (56, "--concurrency 8 --input-tokens 48-208 --output-tokens 16-56"),
    "Open loop": (21, "--rate 1 --input-tokens 80-240 --output-tokens 12-36"),
    "Shared prefix": (
        100,
        "--load shared-prefix --prefix-tokens 400 --prefixes 2 --concurrency 4"
        " --input-tokens 20-100 --output-tokens 12-36",
    ),
    "Long replies": (13, "--concurrency 8 --input-tokens 40-100 --output-tokens 80-140"),
}


class Fleet(NamedTuple):
    name: str
    roles: tuple[str, ...]
    pool_tokens: int
    loads: tuple[str, ...]

    @property
    def flags(self) -> list[str]:
        return ["--max-total-tokens", str(self.pool_tokens), "--context-length", str(min(self.pool_tokens, 1024))]


FLEETS = (
    Fleet("1 colocated", ("null",), 16384, ("Closed loop", "Shared prefix")),
    Fleet("2 colocated", ("null", "null"), 16384, ("Closed loop", "Open loop")),
    Fleet("1 prefill + 1 decode", ("prefill", "decode"), 16384, ("Closed loop", "Open loop", "Shared prefix")),
    Fleet("1 colocated, small pool", ("null",), 768, ("Long replies",)),
)
FIGURES: dict[str, tuple[Callable[[dict[str, Any]], float], float]] = {  # how to read each, and its allowed error
    "Tokens/s": (lambda summary: summary["output_tokens_per_second"], 0.15),
    "Median TTFT, ms": (lambda summary: summary["ttft_ms"]["p50"], 0.25),
    "Median ITL, ms": (lambda summary: summary["itl_ms"]["p50"], 0.25),
}
PROFILE_SECONDS = 18
LEAST_DIFFERENCE = 1.15  # between two real results, for their order to count
MOST_DISTURBANCE, TRIES = 0.05, 3


class Run(NamedTuple):
    disturbance: float  # cores that other programs took
    summary: dict[str, Any]
    cpu_seconds: float  # of the workers
    retractions: float


class Row(NamedTuple):
    real: dict[str, Any]
    predicted: dict[str, Any]
    prefill_seconds: float


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cost-model", help="One for all fleets, made with --threads 1. Default: profile for each.")
    parser.add_argument("--scale", type=float, default=1, help="Of the number of requests, and of the profile's time.")
    parser.add_argument("--only", default="", help="Run the fleets whose names hold this.")
    flags = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("two cores are needed")
    print("Each cell is real / predicted (error).")
    header("Fleet", "Load", *FIGURES, "Retractions", "Workers' CPU, s", "Other programs")
    rows = [each for fleet in FLEETS if flags.only in fleet.name for each in compare(fleet, flags)]
    prefills = ", ".join(f"{each:.2f}" for each in dict.fromkeys(row.prefill_seconds for row in rows))
    print(f"\nThe machine's drift: the profiles put a step of 512 tokens at {prefills} s")
    verdicts = [judge(rows, name) for name in FIGURES]
    sys.exit(0 if all(verdicts) else 1)


def compare(fleet: Fleet, flags: argparse.Namespace) -> Iterator[Row]:
    """A shared machine's speed drifts within minutes, so each fleet idles through a profile of its own."""
    engine = ["--model-path", flags.model_path, "--threads", "1", "--device", "cpu"]
    cores, prefill = sorted(os.sched_getaffinity(0))[-len(fleet.roles) :], fleet.roles.count("prefill")
    sizes = ["--prefill-workers", str(prefill), "--decode-workers", str(len(fleet.roles) - prefill)]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        running(fleet, engine, cores, f"ipc://{folder}/router") as (server, cpu_clock),
    ):
        costs, output = Path(flags.cost_model or f"{folder}/costs.json"), Path(folder, "output.json")
        if not flags.cost_model:
            result_of(pinned(cores[-1], ["profile", *engine, "--seconds", str(PROFILE_SECONDS * flags.scale)]), costs)
        prefill_seconds = interpolate(read_costs(costs).target.by_tokens, 512)
        for name in fleet.loads:
            load = [*LOADS[name][1].split(), "--requests", str(max(2, round(LOADS[name][0] * flags.scale)))]
            real = least_disturbed(partial(run_load, server, cpu_clock, load, output))
            predicted = result_of([*BATON, "predict", "--cost-model", str(costs), *sizes, *fleet.flags, *load], output)
            cells = [compared(read(real.summary), read(predicted["summary"])) for read, _ in FIGURES.values()]
            cells.append(f"{real.retractions:.0f} / {predicted['counters'].get('rebootstraps', 0):.0f}")
            row(fleet.name, name, *cells, compared(real.cpu_seconds, busy(predicted)), f"{real.disturbance:.0%}")
            yield Row(real.summary, predicted["summary"], prefill_seconds)


def least_disturbed(run: Callable[[], Run]) -> Run:
    runs = [run()]
    while runs[-1].disturbance > MOST_DISTURBANCE and len(runs) < TRIES:
        runs.append(run())
    return min(runs, key=lambda each: each.disturbance)


def run_load(server: Server, cpu_clock: Callable[[], float], load: list[str], output: Path) -> Run:
    def readings() -> list[float]:
        return [time.monotonic(), foreign_cpu_seconds(), cpu_clock(), server.counter("baton_rebootstraps_total")]

    before = readings()
    summary = result_of([*BATON, "bench", "--base-url", server.url, *load], output)["runs"][0]["summary"]
    seconds, foreign, cpu, retractions = map(sub, readings(), before)
    return Run(max(0.0, foreign / seconds), summary, cpu, retractions)


def foreign_cpu_seconds() -> float:
    """A clock of what the usable cores have spent on anything but this process and its descendants."""
    cores = [each for index, each in enumerate(psutil.cpu_times(percpu=True)) if index in os.sched_getaffinity(0)]
    ended = os.times().children_user + os.times().children_system
    return sum(each.user + each.nice + each.system + each.steal for each in cores) - cpu_seconds(os.getpid()) - ended


def result_of(command: list[str], output: Path) -> dict[str, Any]:
    ran = subprocess.run([*command, "--output", str(output)], capture_output=True, text=True)
    if ran.returncode:
        raise SystemExit(ran.stderr)
    return json.loads(output.read_text())


def pinned(core: int, arguments: list[str]) -> list[str]:
    return ["taskset", "-c", str(core), *BATON, *arguments]


@contextmanager
def running(
    fleet: Fleet, engine: list[str], cores: list[int], endpoint: str
) -> Iterator[tuple[Server, Callable[[], float]]]:
    """Gives the router, and a clock of the workers' CPU time. The router and the client run where they can."""
    settings = [*engine, *fleet.flags, "--router", endpoint, "--worker-endpoint", endpoint, "--log-level", "error"]
    with ExitStack() as cleanup:
        workers = []
        for core, role in zip(cores, fleet.roles, strict=False):
            command = pinned(core, ["worker", *settings, "--disaggregation-mode", role])
            workers.append(cleanup.enter_context(psutil.Popen(command)))
            cleanup.callback(workers[-1].terminate)
        server = cleanup.enter_context(serving([*BATON, "router", *settings]))
        wait_for(lambda: len(server.workers(state="ready")) == len(workers), "a worker did not start")
        yield server, lambda: sum(cpu_seconds(worker.pid) for worker in workers)


def busy(prediction: dict[str, Any]) -> float:
    roles = [use for name, use in prediction["utilisation"].items() if name != "router"]
    return prediction["summary"]["seconds"] * sum(u["ranks"] * (u["device"]["mean"] + u["host"]["mean"]) for u in roles)


def compared(real: float, predicted: float) -> str:
    places = 1 if real < 100 else 0
    return f"{real:,.{places}f} / {predicted:,.{places}f} ({predicted / real - 1:+.0%})"


def judge(rows: list[Row], name: str) -> bool:
    read, allowed = FIGURES[name]
    values = [(read(row.real), read(row.predicted)) for row in rows]
    errors = [abs(predicted / real - 1) for real, predicted in values]
    pairs = [(low, high) for low, high in combinations(sorted(values), 2) if high[0] > LEAST_DIFFERENCE * low[0]]
    within, agreeing = sum(error <= allowed for error in errors), sum(low[1] < high[1] for low, high in pairs)
    print(
        f"{name}: {within} of {len(rows)} within {allowed:.0%}, the worst {max(errors):.0%};"
        f" the same order in {agreeing} of the {len(pairs)} pairs that differ by over {LEAST_DIFFERENCE - 1:.0%}"
    )
    return within == len(rows) and agreeing == len(pairs)


if __name__ == "__main__":
    main()
