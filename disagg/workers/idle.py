"""Sleep for an idle rank. Ranks that vote together sleep together, so one that wakes must wake the others first."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from disagg import wire
from disagg.sockets.transport import Dialer, Listener, Sockets


class IdleSleeper:
    """For a rank that votes with no other."""

    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets

    def sleep(self, seconds: float) -> bool:
        self._sockets.wait(seconds)
        return False

    def wake_peers(self) -> None:
        pass


@dataclass
class GroupSleeper:
    sockets: Sockets
    listener: Listener
    others: list[Dialer]
    votes: Callable[[], int]  # counts the votes so far. It dates each `Wake`, so that a late one wakes nobody.
    counters: Counter[str]

    def sleep(self, seconds: float) -> bool:
        self.sockets.wait(seconds)
        woken = False
        for _, frame in self.listener.receive():
            if message := wire.read(frame, wire.to_rank, self.counters):
                woken |= message.votes == self.votes()
        return woken

    def wake_peers(self) -> None:
        for other in self.others:
            other.send(wire.Wake(self.votes()))
