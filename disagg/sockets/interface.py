"""What a worker needs of its sockets: ZMQ's, or the simulator's. None of them blocks."""

from collections.abc import Iterable
from typing import Protocol

from disagg import wire


class Dialer(Protocol):
    """One peer, which may come and go."""

    is_cut_off: bool  # as of the last `receive`, it has had no connection for longer than one takes to make

    def receive(self) -> Iterable[tuple[bytes, memoryview]]: ...

    def send(self, message: wire.Message) -> bool: ...

    def close(self) -> None: ...


class RouterDialer(Dialer, Protocol):
    def redial(self) -> None:
        """Drop the connection, and all that is queued either way."""

    def leave(self, farewell: wire.Message) -> None:
        """Close, with a moment for this last message to go."""


class RouterSockets(Protocol):
    def routers(self) -> list[str]:
        """Their endpoints, as last looked up."""

    def dial(self, endpoint: str) -> RouterDialer: ...


class Listener(Protocol):
    """Many peers dial in, each under its own name."""

    endpoint: str

    def receive(self) -> Iterable[tuple[str, bytes]]: ...

    def send(self, peer: str, message: wire.Message, payload: memoryview | None) -> bool: ...


class Sockets(Protocol):
    def dial(self, endpoint: str) -> Dialer: ...

    def listen(self) -> Listener: ...
