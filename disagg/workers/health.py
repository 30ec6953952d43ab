"""A worker has no HTTP port, so its ranks vouch for themselves in files. A file's time says when that runs out."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from disagg.clock import WatchClock
from engine.errors import LaunchError
from engine.settings import FleetSettings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_TIMEOUTS_BEFORE_EXIT = 6
_SUFFIX = ".health"
_LOADING = 0.0


class Health:
    """One rank's file in `--health-dir`. Without that setting it does nothing."""

    def __init__(self, settings: FleetSettings, name: str) -> None:
        """`name` is WORKER.RANK. Raises LaunchError."""
        self._timeout = settings.worker_timeout
        self._progress: int | None = None
        self._advances = 0
        self._is_watched_by_leader = False
        if settings.health_dir:
            path = Path(settings.health_dir).expanduser() / (name + _SUFFIX)
            _prepare(path.parent, worker=name.rpartition(".")[0])
            threading.Thread(target=self._watch, args=(path,), name="health", daemon=True).start()

    def note(self, progress: int | None) -> None:
        """Takes what the router is told, and judges it the same way. None is between steps."""
        self._advances += progress is None or progress != self._progress
        self._progress = progress

    def leave_to_leader(self) -> None:
        """A follower has no loop of its own. If it is wedged, its leader's collective fails and ends the worker."""
        self._is_watched_by_leader = True

    def _watch(self, path: Path) -> None:
        clock, seen, last_advance, expiry = WatchClock(), 0, 0.0, _LOADING
        while True:
            now = clock()
            if self._advances != seen or self._is_watched_by_leader:
                seen, last_advance, expiry = self._advances, now, time.time() + self._timeout
            elif seen and now - last_advance > _TIMEOUTS_BEFORE_EXIT * self._timeout:
                log.error("exiting, to be restarted: no progress for %.0f s", now - last_advance)
                os._exit(1)  # Docker restarts a container that exits, but not one that is unhealthy
            with suppress(OSError):  # the check then fails, as it should
                if not path.exists():
                    path.touch()
                os.utime(path, (expiry, expiry))
            time.sleep(_TICK_SECONDS)


def _prepare(folder: Path, worker: str) -> None:
    """Forget the ranks of an earlier run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("*" + _SUFFIX):
            if not path.name.startswith(worker):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise LaunchError(f"cannot use --health-dir {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise LaunchError(f"cannot use --health-dir {folder}: it is not writable")


def complaint(folder: Path) -> str | None:
    """None if the worker with this folder is healthy."""
    expiries = {path.stem: path.stat().st_mtime for path in folder.glob("*" + _SUFFIX)}
    if not expiries:
        return f"no worker has started with --health-dir {folder}"
    rank, expiry = min(expiries.items(), key=lambda each: each[1])
    if expiry == _LOADING:
        return f"rank {rank} is loading"
    return f"rank {rank} makes no progress" if expiry < time.time() else None
