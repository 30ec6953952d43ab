"""How much memory this machine or container really has free, and giving memory back."""

import ctypes
from pathlib import Path
from typing import Literal

import psutil

from engine.machine.cgroups import cgroup_folders, read_if_there

MemoryTag = Literal["weights", "kv_cache"]  # what a rank can release for a trainer, by SGLang's names

# Per cgroup version: the limits, the usage, and the prefix of its statistics. Past memory.high a group is throttled.
_NAMES = {
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    2: (("memory.max", "memory.high"), "memory.current", ""),
}


def available_memory(root: Path = Path("/"), shared: int = 0) -> int:
    """Bytes that can be taken without swapping, under the tightest limit of our cgroup and its ancestors.

    `shared` bytes of shared memory count as free wherever they are charged, which may be to another container.
    """
    free = [psutil.virtual_memory().available + shared]
    for version, folder in cgroup_folders("memory", root):
        limit_names, usage_name, prefix = _NAMES[version]
        limits = [int(text) for name in limit_names if (text := read_if_there(folder / name).strip()).isdigit()]
        if not (limits and (usage := read_if_there(folder / usage_name))):  # not mounted here, or "max"
            continue
        statistics = dict(map(str.split, read_if_there(folder / "memory.stat").splitlines()))
        inactive, active, charged = (
            int(statistics.get(prefix + name, 0)) for name in ("inactive_file", "active_file", "shmem")
        )
        free.append(min(limits) - int(usage) + inactive + active + min(shared, charged))
    return max(0, min(free))


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB that lie below any in use. musl has no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
