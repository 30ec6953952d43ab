"""Takes a cancel to the other routers by way of ranks, which needs no state store. No I/O and no clock."""

from collections.abc import Callable
from heapq import nlargest
from itertools import count

from disagg import wire
from disagg.recent import Recent
from disagg.routing.membership import Member, Membership

_CARRIERS = 3  # ranks for each cancel, since one may be dying
_MOST_REMEMBERED = 1 << 16

OnDone = Callable[[], object]


class Cancels:
    def __init__(self, router: str, membership: Membership, tell: Callable[[Member, wire.Command], None]) -> None:
        self._router, self._membership, self._tell = router, membership, tell
        self._numbers = count(1)
        self._on_their_way: dict[int, tuple[list[Member], OnDone]] = {}
        self._heard = Recent[tuple[str, int], None](_MOST_REMEMBERED)

    def send(self, scope: wire.CancelScope, id: str, on_done: OnDone) -> None:
        """It is done once a rank has passed it on, or none is left to."""
        reach = {rank: rank.others.routers for rank in self._membership.members.values() if rank.others}
        carriers = nlargest(_CARRIERS, reach, key=reach.__getitem__)
        if not carriers:
            on_done()
            return
        cancel = wire.Cancel(self._router, next(self._numbers), scope, id)
        self._on_their_way[cancel.number] = carriers, on_done
        for rank in carriers:
            self._tell(rank, wire.Relay(cancel))

    def is_news(self, cancel: wire.Cancel) -> bool:
        """A second copy must not end a later request of the same id."""
        if cancel.router == self._router:
            self._finish(cancel.number)
            return False
        if (key := (cancel.router, cancel.number)) in self._heard:
            return False
        self._heard.note([key], None)
        return True

    def forget(self, member: Member) -> None:
        for number, (carriers, _) in list(self._on_their_way.items()):
            if member in carriers:
                carriers.remove(member)
            if not carriers:
                self._finish(number)

    def _finish(self, number: int) -> None:
        if entry := self._on_their_way.pop(number, None):
            entry[1]()
