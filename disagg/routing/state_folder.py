"""Where a router keeps its state: in etcd, or in which folder."""

import fcntl
import os
import re
import socket
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote

from disagg.routing.file_store import LOCK_FILE, STATE_FILE, FileStore, InUse
from disagg.wire import HOW_TO_START_AFRESH
from engine.errors import LaunchError
from engine.identity import digest_of
from engine.machine.files import try_lock
from engine.settings import StateSettings

if TYPE_CHECKING:
    from disagg.routing.etcd_store import EtcdStore

OpenStore: TypeAlias = "FileStore | EtcdStore"


def open_store(settings: StateSettings, model_path: str, port: int) -> OpenStore:
    """`port` is the one that was asked for. Raises LaunchError."""
    if settings.state_store and settings.state_store.startswith("etcd"):
        from disagg.etcd import Address  # aiohttp would slow every other launch
        from disagg.routing.etcd_store import EtcdStore

        return EtcdStore(Address.parse(settings.state_store), settings, time.time_ns)
    if settings.state_store:
        return FileStore(_folder_of(settings.state_store), settings, model_path)
    folder = _default_folder(model_path, port)
    return FileStore(folder, settings, model_path) if port else _for_any_port(folder, settings, model_path)


def _folder_of(url: str) -> Path:
    folder = Path(os.path.expanduser(unquote(url.removeprefix("file://"))))
    if not url.startswith("file://") or not folder.is_absolute() or "\0" in str(folder):
        raise LaunchError("--state-store must be file:///DIR, with the folder's whole path, or etcd://HOST:PORT")
    return Path(os.path.realpath(folder))


def _default_folder(model: str, port: int) -> Path:
    """One for each host, port and model: hosts may share a home."""
    home = os.environ.get("XDG_STATE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.local/state")
    model = os.path.realpath(path) if os.path.exists(path := os.path.expanduser(model)) else model
    name = re.sub(r"[^\w.-]", "_", f"{socket.gethostname()}-{port}-{Path(model).name[:40]}", flags=re.ASCII)
    return Path(home, "baton", f"{name}-{digest_of(model)[:8]}")


def _for_any_port(stem: Path, settings: StateSettings, model_path: str) -> FileStore:
    """Several servers of one model may run with --port 0, so their folders are numbered."""
    stopped = [
        path.parent for path in sorted(stem.parent.glob(f"{stem.name}-*/{STATE_FILE}")) if not _is_held(path.parent)
    ]
    if len(stopped) > 1 and not settings.fresh:
        raise LaunchError(
            f"{len(stopped)} servers of this model with --port 0 have left their state: {', '.join(map(str, stopped))}."
            f" Choose one with --state-store file://FOLDER; {HOW_TO_START_AFRESH}"
        )
    for number in count(1):
        with suppress(InUse):
            return FileStore(
                stopped.pop() if stopped else stem.with_name(f"{stem.name}-{number}"), settings, model_path
            )
    raise AssertionError


def _is_held(folder: Path) -> bool:
    with suppress(OSError), (folder / LOCK_FILE).open("rb") as lock:
        return not try_lock(lock.fileno(), folder / LOCK_FILE, fcntl.LOCK_SH)
    return False
