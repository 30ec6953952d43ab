"""How fast the simulator runs, in CPU time, through the whole path: router, wire, worker, scheduler and back.

python -m benchmarks.simulator
"""

import argparse
import random
import time
from statistics import median
from typing import NamedTuple

from baton.sim.cluster import Cluster
from baton.sim.hooks import Hooks, StepReport
from baton.sim.layout import FlatCosts, Layout, RouterCosts, Workers
from disagg.routing.record import Record, Submission
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings

ROWS, PROMPT_TOKENS = 64, 128
ROUTER = RouterCosts(1e-4, 0, 0, per_message=1e-6, per_message_and_prefill_worker=0, per_burst=1.1e-6)


class Run(NamedTuple):
    request_steps: int
    steps: int
    tokens: int
    seconds: float


def layout_of(prefills: int, decodes: int, drafts: int = 0) -> Layout:
    limits, costs = Limits(4096, 8192, 16, ROWS, 2048, drafts), FlatCosts(step=0.01, token=1e-5, turn=1e-3)
    workers = (
        Workers("prefill", prefills, limits, costs),
        Workers("decode" if prefills else "null", decodes, limits, costs),
    )
    settings = Settings.of(
        max_queued_requests=1 << 20,
        speculative_algorithm="NGRAM" if drafts else None,
        speculative_num_steps=drafts or None,
    )
    return Layout(workers, settings, router=ROUTER, acceptance=1.0)


def replay(layout: Layout, requests: int, clients: int, new_tokens: int) -> Run:
    """Each client sends its next request when its last one ends."""
    rng = random.Random(0)
    prompts = [rng.choices(range(50_000), k=PROMPT_TOKENS) for _ in range(requests)]
    params, ended, rows = SamplingParams(new_tokens), [], []

    def send() -> None:
        if prompts:
            cluster.router.submit(Submission(str(len(prompts)), prompts.pop(), params), on_change, on_refusal)

    def on_change(record: Record) -> None:
        if record.finish:
            ended.append(len(record.tokens))
            send()

    def on_refusal(error: Exception) -> None:
        raise error

    def on_step(step: StepReport) -> None:
        rows.append(len(step.requests))

    began = time.process_time()
    with Cluster(layout, hooks=Hooks(on_step)) as cluster:
        for _ in range(clients):
            send()
        cluster.clock.run(lambda: len(ended) == requests)
    return Run(sum(rows), len(rows), sum(ended), time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=640, help="in the smaller runs")
    parser.add_argument("--rounds", type=int, default=3, help="which alternate; the largest fleet runs once")
    options = parser.parse_args()
    requests = options.requests
    cases = [
        ("colocated", layout_of(0, 1), requests, ROWS, 256),
        ("colocated, 10 times the requests", layout_of(0, 1), 10 * requests, ROWS, 256),
        ("colocated, bursts of 3", layout_of(0, 1, drafts=2), requests, ROWS, 3 * 256),
        ("1 prefill, 1 decode", layout_of(1, 1), requests, ROWS, 256),
    ]
    runs: dict[str, list[Run]] = {name: [] for name, *_ in cases}
    for name, *arguments in cases * options.rounds:
        runs[name].append(replay(*arguments))
    runs["64 prefill, 192 decode"] = [replay(layout_of(64, 192), 192 * ROWS, 192 * ROWS, 64)]
    print("| Fleet | Request-steps | Rows a step | Tokens | CPU seconds | Request-steps a second |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, each in runs.items():
        run = each[0]._replace(seconds=median(one.seconds for one in each))
        print(
            f"| {name} | {run.request_steps:,} | {run.request_steps / run.steps:.1f} | {run.tokens:,}"
            f" | {run.seconds:.2f} | {run.request_steps / run.seconds:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
