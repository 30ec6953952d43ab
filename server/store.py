"""The responses that a later request may go on from. They are kept in this router's memory, within a bound."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from server.limits import MAX_STORED_BYTES

_BYTES_PER_PIECE = 256  # what Python spends on keeping one


@dataclass(eq=False, slots=True)
class Turn:
    """What one response added to a conversation, as the JSON of each item. Later turns share it."""

    before: "Turn | None"
    input: list[bytes]
    output: list[bytes]
    holders: int = 0  # its own response and the next turns, while those are kept

    @property
    def size(self) -> int:
        return sum(len(item) + _BYTES_PER_PIECE for item in (b"", *self.input, *self.output))

    def conversation(self) -> list[bytes]:
        turns = [self]
        while before := turns[-1].before:
            turns.append(before)
        return [item for turn in reversed(turns) for item in (*turn.input, *turn.output)]


@dataclass(frozen=True, slots=True)
class Stored:
    response: bytes
    turn: Turn


class Store:
    """The least recently used go first. A response is found only by the caller that made it."""

    def __init__(self, limit: int = MAX_STORED_BYTES) -> None:
        self.size = 0
        self._limit = limit
        self._kept: OrderedDict[tuple[bytes, str], Stored] = OrderedDict()
        self._lock = threading.RLock()  # long replies are worded off the event loop

    def get(self, caller: bytes, id: str) -> Stored | None:
        with self._lock:
            if stored := self._kept.get((caller, id)):
                self._kept.move_to_end((caller, id))
            return stored

    def put(self, caller: bytes, id: str, stored: Stored) -> None:
        with self._lock:
            self._kept[caller, id] = stored
            self._count(stored, 1)
            while self.size > self._limit:
                self.delete(*next(iter(self._kept)))

    def delete(self, caller: bytes, id: str) -> bool:
        with self._lock:
            if stored := self._kept.pop((caller, id), None):
                self._count(stored, -1)
            return stored is not None

    def _count(self, stored: Stored, change: int) -> None:
        """A turn counts once, for as long as anything that is kept leads to it."""
        self.size += change * (len(stored.response) + _BYTES_PER_PIECE)
        turn: Turn | None = stored.turn
        while turn:
            turn.holders += change
            if turn.holders and turn.holders != change:  # it is neither the first holder nor the last
                return
            self.size += change * turn.size
            turn = turn.before
