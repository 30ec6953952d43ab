"""A child process, as its parent sees it."""

import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Any

import msgspec

from engine.process.fork_server import environment, server


class Child:
    """Calls `target`, a "module:function", in a process that ends with this one, however this one ends.

    `arguments` travel as JSON and take the types that the function declares, and `sockets` follow them. The fork server
    imports `preload` and the target's module, which must start no thread and leave CUDA alone. If this process is
    killed, the server removes `folder`. `name` is for `top`.
    """

    def __init__(
        self,
        name: str,
        target: str,
        *arguments: object,
        sockets: Sequence[socket.socket] = (),
        preload: Sequence[str] = (),
        folder: str = "",
    ) -> None:
        self.news: dict[str, Any] = {}  # pid; then result, or reason and traceback; then the exit code
        self.name, self._is_killed = name, False
        self._reports, reports = Pipe()  # the child and the server both hold this end, so either can outlive the other
        lifeline, self._lifeline = Pipe(duplex=False)
        with reports, lifeline:
            descriptors = [reports.fileno(), lifeline.fileno(), *(each.fileno() for each in sockets)]
            server.request([*preload, target.partition(":")[0]], folder, descriptors)
        self._server = server.process
        call = [name, target, msgspec.to_builtins(arguments), environment(), os.readlink("/proc/self/cwd")]
        with suppress(OSError):  # the server has died, which shows as this child's end
            self._reports.send_bytes(json.dumps(call).encode())

    def fileno(self) -> int:
        """Readable when there is news."""
        return self._reports.fileno()

    @property
    def pid(self) -> int:
        """0 until it has been forked."""
        self.has_ended()
        return self.news.get("pid", 0)

    def wait_for_pid(self) -> int:
        while not self.pid:
            if self.has_ended(within=0.005):
                raise ChildProcessError(self.cause)
        return self.pid

    @property
    def cause(self) -> str:
        """Why it ended, in one line."""
        if reason := self.news.get("reason"):
            return reason
        if "code" in self.news:
            return _describe(self.news["code"])
        with suppress(subprocess.TimeoutExpired):
            if self._server and not self.news:  # most likely in an import
                return f"the fork server ended: {_describe(self._server.wait(1))}"
        return "the cause is unknown, since the fork server has died"

    @property
    def traceback(self) -> str:
        return self.news.get("traceback", "")

    def has_ended(self, within: float = 0) -> bool:
        """One that is killed before its fork never runs, so it has ended at once."""
        deadline = time.monotonic() + within
        try:
            while self._reports.poll(0 if self._is_killed and not self.news else max(0, deadline - time.monotonic())):
                self.news |= json.loads(self._reports.recv_bytes())
        except (EOFError, OSError):
            self._reports.close()
            self._lifeline.close()
        return self._reports.closed or (self._is_killed and not self.news)

    def terminate(self) -> None:
        if not self.pid:
            self.kill()
        elif not self.has_ended():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        self._is_killed = True
        with suppress(OSError):
            self._lifeline.send_bytes(b"")
        server.wake()


def _describe(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed (SIGKILL), perhaps for lack of memory"
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"


def stop(children: Sequence[Child], grace: float = 0) -> None:
    """SIGTERM and `grace` seconds to end, if there are any, and then SIGKILL."""
    deadline = time.monotonic() + grace
    for child in children if grace else ():
        child.terminate()
    for child in children:
        child.has_ended(within=deadline - time.monotonic())
        child.kill()
    for child in children:
        child.has_ended(within=60)  # a process that holds a GPU takes a while to go
