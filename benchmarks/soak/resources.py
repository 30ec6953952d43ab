"""Memory, open files and files on disk, measured whenever the fleet is at rest, and whether they stay flat."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import Fleet

FEWEST_SAMPLES = 9
_MIB = 1 << 20
# A child that is never ended keeps two files open in the process that asked for it.
_ALLOWED_GROWTH = {"private MiB": 4, "mapped shared MiB": 0, "open files": 1, "threads": 1, "files": 0}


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
    def __init__(self, fleet: Fleet, weights_folder: Path) -> None:
        self.series: dict[tuple[str, str], list[float]] = defaultdict(list)  # by owner and quantity
        self._fleet, self._weights_folder = fleet, weights_folder

    def sample(self) -> None:
        names = {rank["worker_pid"]: rank["id"] for rank in self._fleet.ranks()} | {self._fleet.server.pid: "router"}
        names |= {rank["pid"]: f"{rank['id']} rank {rank['rank']}" for rank in self._fleet.ranks()}
        for process in self._fleet.server.processes():
            with suppress(psutil.NoSuchProcess):
                name = names.get(process.pid) or f"{process.name()} {process.pid}"
                for quantity, value in self._of_process(process).items():
                    self.series[name, quantity].append(value)
        self.series["weights folder", "files"].append(len(list(self._weights_folder.glob("*"))))

    def trends(self) -> list[Trend]:
        return [Trend.of(*key, values) for key, values in self.series.items() if len(values) >= FEWEST_SAMPLES]

    def _of_process(self, process: psutil.Process) -> dict[str, float]:
        memory = process.memory_info()
        shared = [each for each in process.memory_maps() if each.path.startswith("/dev/shm/")]
        # Two checkpoints have only two sets of files, so their number would stay flat even if none were ever closed.
        if unused := _open_in_shared_memory(process) - {each.path for each in shared}:
            raise Fault(f"{len(unused)} files of earlier weights are left, such as {min(unused)}")
        return {
            "private MiB": (memory.rss - memory.shared) / _MIB,
            "mapped shared MiB": sum(each.size for each in shared) / _MIB,
            "open files": process.num_fds() - len(process.children()),  # the fork server holds one for each
            "threads": process.num_threads(),
        }


def _open_in_shared_memory(process: psutil.Process) -> set[str]:
    """psutil leaves out files that have no name."""
    paths = set()
    for link in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            paths.add(str(link.readlink()).removesuffix(" (deleted)"))
    return {path for path in paths if path.startswith("/dev/shm/")}


def check_flat(trends: list[Trend]) -> None:
    if grown := [trend for trend in trends if not trend.is_flat]:
        lines = (f"{each.owner}: {each.quantity} went from {each.middle:g} to {each.last:g}" for each in grown)
        raise Fault("; ".join(lines))
    for owner in ("router", "prefill", "decode"):
        if not any(trend.owner.startswith(owner) for trend in trends):
            raise Fault(f"no {owner} process lived long enough to be judged")
