"""How many cores this machine or container really offers, and of which processor."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from engine.machine.cgroups import cgroup_folders, read_if_there

_KEYS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")  # x86's, and Arm's


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its container's quota if that is less."""
    return min([len(allowed_cores()), *(math.ceil(quota) for quota in _quotas(root))])


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def processor_model(root: Path = Path("/")) -> str:
    """For code that picks its arithmetic by more than the instruction set."""
    lines = (line.partition(":") for line in read_if_there(root / "proc/cpuinfo").partition("\n\n")[0].splitlines())
    return "-".join(value.strip() for key, _, value in lines if key.strip() in _KEYS)


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit, in cores, of each cgroup from this process's own up to the top."""
    for version, folder in cgroup_folders("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        limit = [word for name in names for word in read_if_there(folder / name).split()]
        if len(limit) == 2 and limit[0].isdigit():  # no limit is "max" or -1
            yield int(limit[0]) / int(limit[1])
