"""Sleep for an idle rank. Ranks that vote together sleep together, so one that wakes must ring the others first."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from disagg import wire
from disagg.transport import Dialer, Listener

Sockets = list[zmq.Socket[bytes]]


class Sleeper:
    """A rank that votes with no other."""

    def sleep(self, sockets: Sockets, seconds: float) -> bool:
        """Until one of the sockets has something or the time is up. True if instead another rank wants to vote."""
        zmq.select(sockets, [], [], seconds)
        return False

    def ring(self) -> None:
        pass


class Doorbell(Sleeper):
    def __init__(
        self, context: zmq.Context[Any], folder: Path, rank: int, ranks: int, votes: Callable[[], int]
    ) -> None:
        """`votes` counts the votes so far. It dates each ring, so that a late one wakes nobody."""
        self._votes = votes
        self._bell = Listener(context, f"ipc://{folder}/bell-{rank}")
        others = (other for other in range(ranks) if other != rank)
        self._others = [Dialer(context, f"ipc://{folder}/bell-{other}", str(rank)) for other in others]

    def sleep(self, sockets: Sockets, seconds: float) -> bool:
        zmq.select([*sockets, self._bell.socket], [], [], seconds)
        rings = [wire.decode(frame, wire.to_rank) for _, frame in self._bell.receive()]
        return any(ring.votes == self._votes() for ring in rings)

    def ring(self) -> None:
        for other in self._others:
            other.send(wire.Ring(self._votes()))
