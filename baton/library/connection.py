"""The caller's end: starts the host, and carries calls to it.

Threads do the reading and writing, so Ctrl-C never cuts a message in half, and no event loop is needed or blocked.
"""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from baton.library import wire
from baton.library.errors import BatonError

Sink = Callable[[wire.News], object]  # called from another thread

_STOP_SECONDS = 90  # workers that hold GPUs take a while to go


class Connection:
    def __init__(self, flags: list[str]) -> None:
        self._owner, self._numbers = os.getpid(), itertools.count(wire.LAUNCH + 1)
        self._sinks: dict[int, Sink] = {}
        self._lock = threading.RLock()  # a finalizer may take it in any thread, at any moment
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._ready: wire.Ready | None = None
        self._failure: wire.Failed | None = None
        self._is_closed = False
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # whatever `setdefaulttimeout` says
        # Ours come first, since the user's folder may have a server.py or an engine.py.
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "baton.library.host", str(theirs.fileno()), str(self._owner)],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C ends a call, and a notebook keeps its model
            )
        with suppress(BrokenPipeError), self._process.stdin as stdin:  # type: ignore[union-attr]
            stdin.write(json.dumps(flags).encode())  # arguments would show a key to other users
        self._threads = [threading.Thread(target=each, name="baton", daemon=True) for each in (self._read, self._write)]
        for thread in self._threads:
            thread.start()

    @contextmanager
    def call(self, work: wire.Work | None, sink: Sink) -> Iterator[None]:
        """`sink` gets the news of it, which for no work is the launch's. Leaving the block early cancels it."""
        if os.getpid() != self._owner:
            raise BatonError("a model can be used only in the process that started it, not in a fork")
        number = next(self._numbers)
        try:
            with self._lock:
                if known := self._failure or (None if work else self._ready):
                    sink(known)
                elif work:
                    self._sinks[number] = sink
                    self._outbox.put(wire.frame(wire.Order(number, work)))
                else:
                    self._sinks[-number] = sink
            yield
        finally:
            with self._lock:
                self._sinks.pop(-number, None)
                if self._sinks.pop(number, None):
                    self._outbox.put(wire.frame(wire.Order(number, None)))

    def close(self) -> None:
        """Returns once the host and its workers have ended. Harmless to repeat."""
        if os.getpid() != self._owner:
            return
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._wait_for_host()

    def _wait_for_host(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_STOP_SECONDS)
        self._process.kill()  # its children end with it
        return self._process.wait(_STOP_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):
            while data := self._outbox.get():
                self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _read(self) -> None:
        failure = None
        with suppress(OSError), self._socket.makefile("rb") as stream:
            while len(head := stream.read(wire.LENGTH.size)) == wire.LENGTH.size:
                if len(data := stream.read(size := wire.LENGTH.unpack(head)[0])) < size:
                    break
                report = wire.decode_report(data)
                if report.call == wire.LAUNCH and isinstance(report.news, wire.Failed):
                    failure = report.news  # told once nothing is left of the launch
                else:
                    self._deliver(report.call, report.news)
        why = "the model is closed"
        if not self._is_closed:
            code = self._wait_for_host()
            why = f"the model's process has ended, with {f'signal {-code}' if code < 0 else f'exit code {code}'}"
        with self._lock:
            self._failure = failure or wire.Failed(
                "BatonError" if self._ready or self._is_closed else "LaunchError", why
            )
            for sink in list(self._sinks.values()):
                sink(self._failure)
        self._outbox.put(b"")
        self._threads[1].join(_STOP_SECONDS)
        self._socket.close()

    def _deliver(self, call: int, news: wire.News) -> None:
        with self._lock:
            if isinstance(news, wire.Ready):
                self._ready = news
            # Those who wait for the launch are kept under negative numbers.
            for number in [each for each in self._sinks if each < 0] if call == wire.LAUNCH else [call]:
                if sink := self._sinks.get(number):
                    if not isinstance(news, wire.Loading | wire.Pieces):
                        del self._sinks[number]
                    sink(news)
