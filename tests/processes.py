"""Waiting for things, and children that stand in for `subprocess.Popen`."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from engine.process.child import Child

T = TypeVar("T")

# Children of tests and of benchmarks run code that is not installed, and the fork server leaves `.` off its path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))


def wait_until(predicate: Callable[[], T], seconds: float = 60, context: Callable[[], str] = str) -> T:
    """Poll until `predicate` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"still false after {seconds} s. {context()}"
        time.sleep(0.02)
    return result


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def named(name: str, processes: list[psutil.Process]) -> list[psutil.Process]:
    """Those that live, and that `top` would show under this name."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name() == name and alive(process):
                found.append(process)
    return found


class Forked(Child):
    """A real process that costs no import, since it is forked from the server that all tests share."""

    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.wait_for_pid()

    @property
    def returncode(self) -> int | None:
        return self.news.get("result") or self.news["code"] if self.has_ended() else None

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float = 60) -> int | None:
        if not self.has_ended(within=timeout):
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number: signal.Signals) -> None:
        if not self.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
