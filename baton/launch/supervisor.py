"""Starts, restarts and stops the worker processes of `baton serve`."""

import logging
import time
from collections.abc import Sequence

from baton.options.option import HTTP_KEYS
from disagg.clock import WatchClock
from disagg.routing.membership import WorkerStatus
from disagg.workers.topology import ENGINE_MODULES, role_name
from engine.errors import LaunchError
from engine.process.child import Child, stop
from engine.settings import Settings

log = logging.getLogger(__name__)

_TARGET = "disagg.workers.processes:run_worker"
_FIRST_BACKOFF_SECONDS = 0.5
_LAST_BACKOFF_SECONDS = 30.0
_STABLE_SECONDS = 60.0  # a worker that lived this long is restarted promptly again
_GRACE_SECONDS = 3.0
_MISSING_TIMEOUTS = 6  # worker timeouts; a worker that was only stopped for a while rejoins by itself
_FIRST_WORD_SECONDS = 60.0  # on top, for a new process to reach the router


class _Worker:
    """One place in the fleet, and the process that fills it now."""

    def __init__(self, settings: Settings, folder: str) -> None:
        self.name, self.ranks = role_name(settings), settings.parallel.ranks
        self._settings, self._folder = settings.replace(**dict.fromkeys(HTTP_KEYS)), folder
        self._patience = _MISSING_TIMEOUTS * settings.fleet.worker_timeout
        self._backoff = 0.0
        self._start()

    def _start(self) -> None:
        self.child = Child(self.name, _TARGET, self._settings, preload=ENGINE_MODULES, folder=self._folder)
        self._started, self._missing_seconds = time.monotonic(), -_FIRST_WORD_SECONDS
        self._restart_at: float | None = None
        self._verdict = ""

    def supervise(self, states: list[str], elapsed: float) -> None:
        """Restart it if it is dead. Kill it if it has long been lost to the router: it is frozen or wedged."""
        now, is_present = time.monotonic(), len(states) >= self.ranks or "starting" in states
        self._missing_seconds = 0.0 if is_present else self._missing_seconds + elapsed
        if not self.child.has_ended():
            if self._missing_seconds > self._patience:
                self._verdict = f"it was killed after {self._patience:g} s out of the fleet"
                self.child.kill()
        elif self._restart_at is None:
            backoff = 2 * self._backoff if now - self._started < _STABLE_SECONDS else 0
            self._backoff = min(max(backoff, _FIRST_BACKOFF_SECONDS), _LAST_BACKOFF_SECONDS)
            self._restart_at = now + self._backoff
            summary = f"the {self.name} worker (pid {self.child.pid}) ended: {self._verdict or self.child.cause}"
            log.error("%s", f"{summary}; restarting it in {self._backoff:g} s\n{self.child.traceback}".rstrip())
        elif now >= self._restart_at:
            try:
                self._start()
            except OSError as error:  # no memory or process slot: the rest of the fleet carries on
                log.error("cannot restart the %s worker: %s", self.name, error)
                self._restart_at = now + _LAST_BACKOFF_SECONDS


class Supervisor:
    def __init__(self, workers: Sequence[Settings] = (), folder: str = "") -> None:
        """Starts the workers. `folder` is removed if this process is killed."""
        self._workers = [_Worker(each, folder) for each in workers]
        self.ranks = sum(each.ranks for each in self._workers)
        self._clock, self._checked = WatchClock(), 0.0

    def check_launch(self, ranks: list[WorkerStatus]) -> tuple[bool, float]:
        """Whether all are ready, and how far they have got. One that cannot start once would fail again."""
        for worker in self._workers:
            if worker.child.has_ended():
                if worker.child.traceback:
                    log.debug("%s", worker.child.traceback)
                raise LaunchError(f"the {worker.name} worker could not start: {worker.child.cause}")
        pids = {each.child.pid for each in self._workers}
        ours = [rank for rank in ranks if rank.worker_pid in pids]
        progress = sum(rank.progress if rank.state == "starting" else 1 for rank in ours) / self.ranks
        return sum(rank.state == "ready" for rank in ours) == self.ranks, progress

    def supervise(self, ranks: list[WorkerStatus]) -> None:
        before, self._checked = self._checked, self._clock()
        for worker in self._workers:
            pid = worker.child.pid
            worker.supervise([rank.state for rank in ranks if rank.worker_pid == pid], self._checked - before)

    def stop(self) -> None:
        stop([worker.child for worker in self._workers], _GRACE_SECONDS)
