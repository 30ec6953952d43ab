"""Which responses stay within a bound, wherever their bytes are. No I/O."""

from collections import Counter, OrderedDict, defaultdict

from server.store.interface import Stored, Turn


class Ledger:
    """The caller that has the most gives way, so none can push another below an equal share."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes = Counter[bytes]()
        self._kept: defaultdict[bytes, OrderedDict[str, Stored]] = defaultdict(OrderedDict)  # least recently used first

    @property
    def size(self) -> int:
        return self._sizes.total()

    def get(self, caller: bytes, id: str) -> Stored | None:
        if stored := self._kept[caller].get(id):
            self._kept[caller].move_to_end(id)
        return stored

    def add(self, caller: bytes, stored: Stored) -> None:
        self.remove(caller, stored.turn.id)
        self._kept[caller][stored.turn.id] = stored
        self._count(caller, stored, 1)

    def remove(self, caller: bytes, id: str) -> bool:
        if stored := self._kept[caller].pop(id, None):
            self._count(caller, stored, -1)
        return stored is not None

    def trim(self) -> None:
        """It may not get there: damaged turns that go on from each other are held for ever."""
        while self.size > self._limit and (callers := [caller for caller, kept in self._kept.items() if kept]):
            caller = max(callers, key=self._sizes.__getitem__)
            self.remove(caller, next(iter(self._kept[caller])))

    def _count(self, caller: bytes, stored: Stored, change: int) -> None:
        """A turn counts once, for as long as anything that is kept leads to it."""
        self._sizes[caller] += change * stored.size
        turn: Turn | None = stored.turn
        while turn:
            turn.holders += change
            if turn.holders and turn.holders != change:  # it is neither the first holder nor the last
                return
            self._sizes[caller] += change * turn.size
            turn = turn.before
