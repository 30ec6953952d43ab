"""Two real routers against one, over etcd and the same mock workers: the check on `benchmarks.several_routers`.

python -m benchmarks.two_routers

Each router has a core. The mock workers and the clients need about two more; without them, "Requests a second" shows
the host's limit, and only the capacity compares the routers. That is their number times the requests that each serves
for a second of its own CPU, which is what the simulator charges.
"""

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import uvloop

from benchmarks.router import CALL_STEP, CALLERS, calling, mock, pin
from benchmarks.servers import BATON, Server, parser_for, serving, wait_for
from engine.settings import Settings
from tests.etcd import EtcdCluster

_WORKERS = 2  # so that a router has a choice to make
_LOADS = {"short chat": 1, "chat of 2,000 tokens": 400}  # by the sentences in its prompt


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="For each load, fleet and round.")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    print("| Load | Requests a second: one router, two | Ratio | Capacity: one, two | Ratio |\n|---|---|---|---|---|")
    with fleet(flags.model_path, 1) as one, fleet(flags.model_path, 2) as two:
        for name, sentences in _LOADS.items():
            body = {"messages": [{"role": "user", "content": " Tell me a story." * sentences}], "max_tokens": 1}
            measure = partial(calling, path="/v1/chat/completions", body=body, seconds=flags.seconds)
            rounds = [(*uvloop.run(measure(one)), *uvloop.run(measure(two))) for _ in range(flags.rounds)]
            rate, capacity, both, each = map(statistics.median, zip(*rounds, strict=True))
            rates = f"{rate:,.0f}, {both:,.0f} | {both / rate:.2f}×"
            print(f"| {name} | {rates} | {capacity:,.0f}, {2 * each:,.0f} | {2 * each / capacity:.2f}× |", flush=True)


@contextmanager
def fleet(model: str, count: int) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        folder, etcd = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), stack.enter_context(EtcdCluster())
        endpoints = [f"ipc://{folder}/router{index}" for index in range(count)]
        command = [*BATON, "router", "--model-path", model, "--state-store", etcd.url]
        routers = [stack.enter_context(serving([*command, "--worker-endpoint", each])) for each in endpoints]
        for router, core in zip(routers, sorted(os.sched_getaffinity(0), reverse=True) * count, strict=False):
            pin(router, core)
        settings = Settings.of(model_path=model, router=",".join(endpoints), max_running_requests=CALLERS)
        for _ in range(_WORKERS):
            (worker := multiprocessing.Process(target=mock, args=(settings, CALL_STEP, 0), daemon=True)).start()
            stack.callback(worker.kill)
        wait_for(
            lambda: all(len(each.workers(state="ready")) == _WORKERS for each in routers), "a mock worker did not join"
        )
        yield routers


if __name__ == "__main__":
    main()
