"""Starts, restarts and stops the worker processes of `baton serve`."""

import logging
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from baton.options.variables import to_environment
from disagg.clock import WatchClock
from disagg.lifeline import last_words
from disagg.routing.membership import WorkerStatus
from engine.errors import LaunchError
from engine.settings import Settings

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.5
_LAST_BACKOFF_SECONDS = 30.0
_STABLE_SECONDS = 60.0  # a worker that lived this long is restarted promptly again
_GRACE_SECONDS = 3.0
_MISSING_TIMEOUTS = 6  # worker timeouts; a worker that was only stopped for a while rejoins by itself
_FIRST_WORD_SECONDS = 60.0  # on top, for a new process to reach the router


class _Child:
    """One place in the fleet, and the process that fills it now."""

    def __init__(self, settings: Settings, folder: str) -> None:
        self.name = "colocated" if settings.fleet.disaggregation_mode == "null" else settings.fleet.disaggregation_mode
        self.ranks = settings.parallel.ranks
        self.restart_at: float | None = None
        self.backoff = 0.0
        self.patience = _MISSING_TIMEOUTS * settings.fleet.worker_timeout
        self._settings = settings
        self._folder = folder
        self.start()

    def start(self) -> None:
        # The child watches this link to learn of our death, and writes to it the reason for its own.
        self._link, theirs = socket.socketpair()
        self._link.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.launch.child", self.name, str(theirs.fileno()), self._folder],
                stdin=subprocess.DEVNULL,
                env=to_environment(self._settings),
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches only the launcher, which stops things in order
            )
        self.started = time.monotonic()
        self.restart_at = None
        self.missing_seconds = -_FIRST_WORD_SECONDS
        self._is_put_down = False

    def put_down(self) -> None:
        """Its ranks too: a frozen one would not notice that its parent has gone."""
        self._is_put_down = True
        with suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
        self.process.kill()

    def last_words(self) -> tuple[str, str]:
        """Why the process ended, in one line, and its traceback if it left one."""
        with self._link:
            reason, _, traceback = last_words(self._link).partition("\n")
        code = self.process.returncode
        if self._is_put_down:
            return f"it was killed after {self.patience:g} s out of the fleet", ""
        if code == -signal.SIGKILL:
            return "it was killed (SIGKILL), perhaps for lack of memory", ""
        return reason or (f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"), traceback


class Supervisor:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._children: list[_Child] = []
        self._clock = WatchClock()
        self._checked = 0.0

    def start(self, settings: Settings) -> None:
        self._children.append(_Child(settings, self._folder))

    def pids(self) -> list[int]:
        return [child.process.pid for child in self._children]

    def ranks(self) -> int:
        return sum(child.ranks for child in self._children)

    def check_launch(self) -> None:
        """A worker that cannot start once would fail again, so its death ends the launch."""
        for child in self._children:
            if child.process.poll() is not None:
                reason, traceback = child.last_words()
                if traceback:
                    log.debug("%s", traceback)
                raise LaunchError(f"the {child.name} worker could not start: {reason}")

    def kill_missing(self, ranks: list[WorkerStatus]) -> None:
        """Kill each child that lives, but has long been lost to the router: it is frozen or wedged."""
        before, self._checked = self._checked, self._clock()
        for child in self._children:
            states = [rank.state for rank in ranks if rank.worker_pid == child.process.pid]
            is_present = len(states) >= child.ranks or "starting" in states
            child.missing_seconds = 0.0 if is_present else child.missing_seconds + self._checked - before
            if child.missing_seconds > child.patience and child.process.poll() is None:
                child.put_down()

    def restart_dead(self) -> None:
        now = time.monotonic()
        for child in self._children:
            if child.restart_at is None and child.process.poll() is not None:
                backoff = 2 * child.backoff if now - child.started < _STABLE_SECONDS else 0
                child.backoff = min(max(backoff, _FIRST_BACKOFF_SECONDS), _LAST_BACKOFF_SECONDS)
                child.restart_at = now + child.backoff
                reason, traceback = child.last_words()
                summary = f"the {child.name} worker (pid {child.process.pid}) ended: {reason}"
                log.error("%s", f"{summary}; restarting it in {child.backoff:g} s\n{traceback}".rstrip())
            elif child.restart_at is not None and now >= child.restart_at:
                try:
                    child.start()
                except OSError as error:  # no memory or process slot: the rest of the fleet carries on
                    log.error("cannot restart the %s worker: %s", child.name, error)
                    child.restart_at = now + _LAST_BACKOFF_SECONDS

    def stop(self) -> None:
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in self._children:
            try:
                child.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
