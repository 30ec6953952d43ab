"""Lends open files to the other processes that can enter a folder, over Unix sockets in it."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress

_SUFFIX = ".socket"
_LONGEST_NAME = 256


class Lender:
    """A question is a name, with a socket for the answer: the descriptor, or only that socket's closing."""

    def __init__(self, folder: int, lend: Callable[[str], AbstractContextManager[int | None]]) -> None:
        """Raises OSError."""
        self.name, self._lend = secrets.token_hex(8) + _SUFFIX, lend
        with ExitStack() as on_failure:
            self._socket = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            self._socket.bind(_address(folder, self.name))
            on_failure.pop_all()
        self._thread = threading.Thread(target=self._serve, name="lender", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RD)
        self._thread.join()
        self._socket.close()

    def _serve(self) -> None:
        while (question := socket.recv_fds(self._socket, _LONGEST_NAME, 1))[0]:
            name = question[0].decode(errors="replace")
            for descriptor in question[1]:
                with suppress(OSError), socket.socket(fileno=descriptor) as asker, self._lend(name) as file:
                    if file is not None:
                        socket.send_fds(asker, [b"+"], [file])


class Borrower:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._late: dict[str, socket.socket] = {}  # a frozen lender is asked nothing more until it has answered

    def borrow(self, folder: int, name: str) -> int | None:
        """A new descriptor, from whichever lender has it. It also removes the sockets of those that have died."""
        for stale in self._answers(list(self._late), 0.0):
            os.close(stale)
        lenders = [each for each in os.listdir(folder) if each.endswith(_SUFFIX) and each not in self._late]
        found = self._answers([lender for lender in lenders if self._ask(folder, lender, name)], self._patience)
        for descriptor in found[1:]:
            os.close(descriptor)
        return found[0] if found else None

    def close(self) -> None:
        while self._late:
            self._late.popitem()[1].close()

    def _ask(self, folder: int, lender: str, name: str) -> bool:
        ours, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as link:
            try:
                link.connect(_address(folder, lender))
                socket.send_fds(link, [name.encode()], [theirs.fileno()])
            except OSError as error:
                ours.close()
                if isinstance(error, ConnectionRefusedError):
                    with suppress(FileNotFoundError):
                        os.unlink(lender, dir_fd=folder)
                return False
        self._late[lender] = ours
        return True

    def _answers(self, lenders: list[str], seconds: float) -> list[int]:
        deadline, descriptors = time.monotonic() + seconds, []
        for lender in lenders:
            with suppress(TimeoutError, BlockingIOError):
                self._late[lender].settimeout(max(0.0, deadline - time.monotonic()))
                descriptors += socket.recv_fds(self._late[lender], 1, 1)[1]
                self._late.pop(lender).close()
        return descriptors


def _address(folder: int, name: str) -> str:
    return f"/proc/self/fd/{folder}/{name}"  # short enough for a socket, wherever the folder is
