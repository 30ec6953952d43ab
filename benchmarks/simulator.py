"""How fast the simulator runs, in CPU time, through the whole path: router, wire, worker, scheduler and back.

python -m benchmarks.simulator
"""

import random
import time
from statistics import median
from typing import NamedTuple

from baton.sim.cluster import Cluster
from baton.sim.hooks import Hooks, StepReport
from baton.sim.layout import FlatCosts, Layout, RouterCosts, Workers
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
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
    parser = parser_for(__doc__, None)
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
    header("Fleet", "Request-steps", "Rows a step", "Tokens", "CPU seconds", "Request-steps a second")
    for name, each in runs.items():
        (work, steps, tokens, _), seconds = each[0], median(one.seconds for one in each)
        row(name, f"{work:,}", f"{work / steps:.1f}", f"{tokens:,}", f"{seconds:.2f}", f"{work / seconds:,.0f}")


if __name__ == "__main__":
    main()
