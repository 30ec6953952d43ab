"""How much memory this machine or container really has free."""

from pathlib import Path

import psutil

# Per cgroup version: its mount under the root, the limit, the usage, and the statistics that count reclaimable files.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))


def available_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes that can be taken without swapping, under the tightest limit of our cgroup and its ancestors."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, reclaimable = _V1 if controllers else _V2
        ours = Path(group.lstrip("/"))
        for folder in (root / mount / each for each in (ours, *ours.parents)):
            try:
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            free.append(room + _sum_of(folder / "memory.stat", reclaimable))
    return max(0, min(free))


def _sum_of(statistics: Path, names: tuple[str, ...]) -> int:
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    return sum(int(value) for name, value in map(str.split, lines) if name in names)
