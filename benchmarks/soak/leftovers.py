"""Processes, files, keys and stored pages that nothing needs. Each function names those that it finds."""

import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil
import redis

from benchmarks.soak.fleet import Node
from disagg.tiers.redis_store import PAGES
from engine.device.cpu.busy_flags import busy_flags_path
from engine.machine.shared_files import SharedFiles
from tests.etcd import EtcdCluster


def of_node(node: Node, adapters: Collection[str]) -> Iterator[str]:
    """`adapters` are the ids of those that are loaded. A rank holds an adapter's file while it may need a slot."""
    started = psutil.Process(node.process.pid).create_time() if node.process else inf
    staged = {path for path in node.weights.glob("*") if path.suffix != ".kept"}
    for process in node.processes():
        with suppress(psutil.NoSuchProcess):
            if process.create_time() < started or process.name() == "receiver":
                yield f"{node.name} has left the process {process.name()} {process.pid}"
            held, mapped = (
                open_files(process),
                {each.path.removesuffix(" (deleted)") for each in process.memory_maps()},
            )
            staged |= {path for path in map(Path, held | mapped) if path.parent == node.weights}
            # Two checkpoints have only two sets of files, so their number would stay flat if none were ever closed.
            if unused := {path for path in held - mapped if path.startswith("/dev/shm/")}:
                yield f"{node.name} holds {len(unused)} files of earlier weights, such as {min(unused)}"
    if len(weights := sorted(path.name for path in staged if path.stem not in adapters)) > 1:
        yield f"{node.name} has more than the served weights and the loaded adapters: {weights}"
    for path in node.temporary.iterdir():
        yield f"{node.name} has left the temporary file {path.name}"


def open_files(process: psutil.Process) -> set[str]:
    """psutil leaves out files that have no name."""
    paths = set()
    for link in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            paths.add(str(link.readlink()).removesuffix(" (deleted)"))
    return paths


def in_shared_memory() -> set[Path]:
    """The host's, whoever made them. The flags and the folder at which a user's workers meet are meant to stay."""
    folder = SharedFiles().folder
    return set(folder.parent.rglob("*")) - {folder, busy_flags_path()}


def of_sockets(folder: Path) -> Iterator[str]:
    for path in filter(Path.is_socket, folder.iterdir()):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)):
                yield f"nobody listens on the socket {path.name}"


def of_etcd(etcd: EtcdCluster, routers: int) -> Iterator[str]:
    """Once the stored responses have been deleted."""
    keys = set(etcd.keys("/baton/")) - {"/baton/control/state"}
    entries = {key for key in keys if key.startswith("/baton/control/routers/")}
    yield from (f"etcd has the key {key}" for key in sorted(keys - entries if len(entries) <= routers else keys))


def stored_bytes(url: str) -> int:
    """Of the pages themselves, whatever the store's own account says."""
    script = "local n = 0 for _, key in ipairs(redis.call('KEYS', ARGV[1])) do n = n + redis.call('STRLEN', key) end"
    with redis.Redis.from_url(url, socket_timeout=60) as client:
        return int(client.eval(f"{script} return n", 0, f"{PAGES}*"))
