"""Sleep for an idle rank. Ranks that vote together sleep together, so one that wakes must wake the others first."""

from collections import Counter
from collections.abc import Callable

import zmq

from disagg import wire
from disagg.sockets.transport import Dialer, Listener

Sockets = list[zmq.Socket[bytes]]


class IdleSleeper:
    """A rank that votes with no other."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()

    def sleep(self, sockets: Sockets, seconds: float) -> bool:
        """Until one of the sockets has something or the time is up. True if instead another rank wants to vote."""
        zmq.select(sockets, [], [], seconds)
        return False

    def wake_peers(self) -> None:
        pass


class GroupSleeper(IdleSleeper):
    def __init__(self, listener: Listener, others: list[Dialer], votes: Callable[[], int]) -> None:
        """`votes` counts the votes so far. It dates each `Wake`, so that a late one wakes nobody."""
        super().__init__()
        self._listener, self._others, self._votes = listener, others, votes

    def sleep(self, sockets: Sockets, seconds: float) -> bool:
        zmq.select([*sockets, self._listener.socket], [], [], seconds)
        woken = False
        for _, frame in self._listener.receive():
            try:
                woken |= wire.decode(frame, wire.to_rank).votes == self._votes()
            except wire.Garbage:
                self.counters["dropped_messages"] += 1
        return woken

    def wake_peers(self) -> None:
        for other in self._others:
            other.send(wire.Wake(self._votes()))
