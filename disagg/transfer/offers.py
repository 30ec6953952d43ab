"""Holds the pages that peers may be reading, whatever becomes of the sequences that they were computed for."""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field

from disagg.transfer.fabric import Fabric, PoolPages
from engine.schedule.prefix_cache import PrefixCache

log = logging.getLogger(__name__)


@dataclass
class _Unread:
    since: float  # its reader's last progress
    runs: deque[tuple[int, PoolPages]] = field(default_factory=deque)  # each with the place in the chain of its end


class Offers:
    """Credit bounds those of each transfer."""

    def __init__(self, cache: PrefixCache, fabric: Fabric, timeout: float, counters: Counter[str]) -> None:
        self.fabric = fabric
        self._pools, self._timeout, self._counters = cache.pools, timeout, counters
        self._unread: dict[tuple[str, int], _Unread] = {}

    def held(self) -> list[PoolPages]:
        return [pages for unread in self._unread.values() for _, pages in unread.runs]

    def hold(self, peer: str, transfer: int, end: int, pages: PoolPages, now: float) -> None:
        self._unread.setdefault((peer, transfer), _Unread(now)).runs.append((end, pages))
        for pool, own in zip(self._pools, pages, strict=False):
            pool.hold(own)

    def release(self, peer: str, transfer: int, received: float, now: float) -> None:
        """The peer will read none below `received`."""
        if unread := self._unread.get((peer, transfer)):
            while unread.runs and unread.runs[0][0] <= received:
                unread.since = now
                for pool, own in zip(self._pools, unread.runs.popleft()[1], strict=False):
                    pool.release(own)
            if not unread.runs:
                del self._unread[peer, transfer]

    def expire(self, now: float) -> None:
        """A silent peer may only be frozen, and read when it thaws. So its pages go only with its access to them."""
        late = next((peer for (peer, _), each in self._unread.items() if now - each.since > self._timeout), None)
        if late is not None:
            log.warning("revoking the pages on offer, because %s has not read its own in %g s", late, self._timeout)
            self.fabric.revoke()
            self._counters["kv_revocations"] += 1
            self.release_all()

    def release_all(self) -> None:
        """No peer has access any more."""
        for peer, transfer in list(self._unread):
            self.release(peer, transfer, float("inf"), 0.0)
