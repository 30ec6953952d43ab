"""Two real routers against one, over etcd and the same mock workers: the check on `benchmarks.several_routers`.

python -m benchmarks.two_routers

Each router is held to --share of a core, as if it had a slower machine of its own. That leaves a small host room for
the mock workers, the clients and etcd, so the routers are what limits the rate.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import psutil
import uvloop

from benchmarks.mock_fleet import CALL_STEP, CALLERS, calling, mock_fleet
from benchmarks.rounds import header, row
from benchmarks.servers import Server, parser_for
from tests.etcd import EtcdCluster

_WORKERS = 2  # so that a router has a choice to make
_TICK_SECONDS = 0.01
_LOADS = {"short chat": 1, "chat of 2,000 tokens": 400}  # by the sentences in its prompt


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="For each load, fleet and round.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=0.4, help="Of a core, for each router.")
    flags = parser.parse_args()

    def measure(routers: list[Server], body: dict[str, Any]) -> tuple[float, float]:
        with held_to(flags.share, routers):
            rate, per_cpu_second = uvloop.run(calling(routers, "/v1/chat/completions", body, flags.seconds))
        return rate, rate / per_cpu_second / len(routers) / flags.share

    header("Load", "Requests a second: one router, two", "Gain", "Of their share of CPU, they used")
    with fleet(flags.model_path, 1) as one, fleet(flags.model_path, 2) as two:
        for name, sentences in _LOADS.items():
            body = {"messages": [{"role": "user", "content": " Tell me a story." * sentences}], "max_tokens": 1}
            rounds = [(*measure(one, body), *measure(two, body)) for _ in range(flags.rounds)]
            rate, used, both, each_used = map(median, zip(*rounds, strict=True))
            gain = median(each[2] / each[0] for each in rounds)
            row(name, f"{rate:,.0f}, {both:,.0f}", f"{gain:.2f}×", f"{used:.0%}, {each_used:.0%}")


@contextmanager
def held_to(share: float, routers: list[Server]) -> Iterator[None]:
    """Suspends a router whenever it has used more."""
    is_over = threading.Event()

    def hold(process: psutil.Process) -> None:
        began, before = time.monotonic(), sum(process.cpu_times()[:2])
        while not is_over.wait(_TICK_SECONDS):
            excess = (sum(process.cpu_times()[:2]) - before) / share - (time.monotonic() - began)
            if excess > 0:
                process.suspend()
                is_over.wait(excess)
                process.resume()

    threads = [threading.Thread(target=hold, args=(psutil.Process(each.pid),)) for each in routers]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


@contextmanager
def fleet(model: str, count: int) -> Iterator[list[Server]]:
    with (
        EtcdCluster() as etcd,
        mock_fleet(model, CALLERS, CALL_STEP, "--state-store", etcd.url, routers=count, workers=_WORKERS) as routers,
    ):
        yield routers


if __name__ == "__main__":
    main()
