"""Memory, descriptors and threads, measured whenever the fleet is at rest, and whether they stay flat."""

from collections import defaultdict
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.leftovers import open_files
from engine.process import fork_server

FEWEST_SAMPLES = 9
_MIB = 1 << 20
# A child that is never ended keeps two files open in the process that asked for it.
_ALLOWED_GROWTH = {"private MiB": 4, "mapped shared MiB": 0, "open files": 1, "threads": 1}


class Trend(NamedTuple):
    owner: str
    quantity: str
    samples: int
    middle: float
    last: float

    @classmethod
    def of(cls, owner: str, quantity: str, values: list[float]) -> "Trend":
        """The medians of the middle and the last third. The first third is for caches to fill."""
        third = len(values) // 3
        return cls(owner, quantity, len(values), median(values[-2 * third : -third]), median(values[-third:]))

    @property
    def is_flat(self) -> bool:
        return self.last - self.middle <= _ALLOWED_GROWTH[self.quantity]


class Resources:
    def __init__(self, fleet: Fleet) -> None:
        self.series: dict[tuple[str, str], list[float]] = defaultdict(list)  # by owner and quantity
        self._fleet = fleet

    def sample(self) -> None:
        owned = [(node.name, process) for node in self._fleet.nodes for process in node.processes()]
        for name, process in *owned, ("all", psutil.Process(fork_server.server.pid)):
            with suppress(psutil.NoSuchProcess):
                for quantity, value in _of_process(process).items():
                    self.series[f"{name}, {process.name()} {process.pid}", quantity].append(value)

    def trends(self) -> list[Trend]:
        return [Trend.of(*key, values) for key, values in self.series.items() if len(values) >= FEWEST_SAMPLES]


def _of_process(process: psutil.Process) -> dict[str, float]:
    memory = process.memory_info()
    shared = [each for each in process.memory_maps() if each.path.startswith("/dev/shm/")]
    # Their number goes up and down with the adapters, and with what the model and its drafter have in common.
    # `leftovers` accounts for each.
    weights = {path for path in open_files(process) if path.startswith("/dev/shm/") or path.endswith(".safetensors")}
    return {
        "private MiB": (memory.rss - memory.shared) / _MIB,
        "mapped shared MiB": sum(each.size for each in shared) / _MIB,
        "open files": process.num_fds() - len(weights) - len(process.children()),  # a fork server has one for each
        "threads": process.num_threads(),
    }


def check_flat(trends: list[Trend]) -> None:
    if grown := [trend for trend in trends if not trend.is_flat]:
        lines = (f"{each.owner}: {each.quantity} went from {each.middle:g} to {each.last:g}" for each in grown)
        raise Fault("; ".join(lines))
    for owner in ("router", "prefill", "decode"):
        if not any(trend.owner.startswith(owner) for trend in trends):
            raise Fault(f"no {owner} process lived long enough to be judged")
