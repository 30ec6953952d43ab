"""Which decode rank serves each request, and which requests wait at the router. No I/O and no clock."""

import logging
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Container

from disagg import wire
from disagg.routing.membership import Member, Membership
from disagg.routing.record import Record
from engine.cache.pages import chain_next, chain_start
from engine.request import Request

log = logging.getLogger(__name__)

MOST_REMEMBERED_PAGES = 1 << 17  # for each rank
MOST_EXTRA_REQUESTS = 32  # that a rank is given for the sake of its cache, beyond one and a half times the least load
_TOKENS_PER_EXTRA_REQUEST = 16
_FULL_POOL = 0.9


class Placement:
    def __init__(self, membership: Membership, tell: Callable[[Member, wire.Command], None]) -> None:
        self.held: dict[str, Record] = {}
        self._membership, self._tell = membership, tell
        self._placed: dict[Member, dict[str, Record]] = {}
        # What each rank's cache is likely to hold, least recently used first. A wrong guess costs only time.
        self._pages: dict[Member, OrderedDict[bytes, None]] = {}
        self._isolated: Record | None = None
        self._last_named: tuple[Request | None, list[bytes]] = None, []

    def on(self, member: Member) -> list[Record]:
        return list(self._placed.get(member, {}).values())

    def hold(self, record: Record) -> None:
        self.held[record.request.id] = record

    def take_back(self, record: Record) -> None:
        """It will bootstrap again from its tokens, wherever it is placed next."""
        self.remove(record, abort=True)
        record.next_attempt()
        self.hold(record)

    def remove(self, record: Record, abort: bool) -> None:
        if member := record.worker:
            if abort:
                self._tell(member, wire.Abort(record.request.id))
            self._remember(member, self._page_names(record))
            del self._placed[member][record.request.id]
            record.worker = None
        self.held.pop(record.request.id, None)

    def forget_pages(self) -> None:
        for pages in self._pages.values():
            pages.clear()

    def forget(self, member: Member) -> None:
        """Its requests have been taken back."""
        self._placed.pop(member, None)
        self._pages.pop(member, None)

    def dispatch(self) -> None:
        """Place the held requests, oldest first. One suspect at a time gets a whole worker until its next token."""
        if not self.held or not (ranks := self._membership.ready("decode", "null")):
            return
        if not (self._isolated and self._isolated.worker and self._isolated.is_suspect):
            suspects = (record for record in self.held.values() if record.is_suspect)
            self._isolated = min(suspects, key=_arrival, default=None)
            if self._isolated:
                self._isolate(self._isolated, min(ranks, key=self._load))
        if self._isolated and (member := self._isolated.worker):
            ranks = [each for each in ranks if each.info.worker != member.info.worker]
        for record in sorted(self.held.values(), key=_arrival) if ranks else ():
            if not record.is_suspect:
                names = self._page_names(record)
                self._place(record, member := self._choose(ranks, record, names))
                if self._hits(member, names) < len(names):
                    self._remember(member, names)

    def _isolate(self, record: Record, member: Member) -> None:
        log.warning("request %r was on %d lost workers; running it alone", record.request.id, record.crashes)
        for rank in self._membership.ranks_of(member.info.worker):  # they die together
            for other in self.on(rank):
                self.take_back(other)
        self._place(record, member)

    def _choose(self, ranks: list[Member], record: Record, names: list[bytes]) -> Member:
        """The rank that has most of its prefix, among those that are not overloaded."""
        if len(ranks) == 1:
            return ranks[0]
        loads = [len(self._placed.get(rank, ())) for rank in ranks]
        least, first = min(loads), names[0] if names else None
        ranks = [  # any other is busier than these, and has nothing to make up for it
            rank for rank, load in zip(ranks, loads, strict=True) if load == least or first in self._pages.get(rank, ())
        ]
        hits = {rank: self._hits(rank, names) for rank in ranks}
        idlest = min(ranks, key=lambda rank: (self._load(rank), -hits[rank]))

        def can_take(rank: Member) -> bool:
            extra = (hits[rank] - hits[idlest]) * self._page_size // _TOKENS_PER_EXTRA_REQUEST
            if record.request.params.choice:  # a prompt's samples share one prefill
                extra = MOST_EXTRA_REQUESTS
            most = 1.5 * self._load(idlest) + min(extra, MOST_EXTRA_REQUESTS)
            return self._load(rank) <= most and (_is_full(idlest) or not _is_full(rank))

        allowed = [rank for rank in ranks if rank is idlest or can_take(rank)]
        return min(allowed, key=lambda rank: (-hits[rank], self._load(rank), len(self._pages.get(rank, ()))))

    def _hits(self, member: Member, names: list[bytes]) -> int:
        pages: Container[bytes] = self._pages.get(member, ())
        if not names or names[0] not in pages:
            return 0
        return bisect_left(names, True, key=lambda name: name not in pages)  # what is left of a chain is a prefix

    def _place(self, record: Record, member: Member) -> None:
        log.debug("request %r: attempt %d goes to %s", record.request.id, record.request.attempt, member.id)
        del self.held[record.request.id]
        record.worker = member
        self._placed.setdefault(member, {})[record.request.id] = record
        self._tell(member, wire.Submit(record.request))

    def _load(self, member: Member) -> int:
        return len(self._placed.get(member, ()))

    @property
    def _page_size(self) -> int:
        assert self._membership.identity
        return self._membership.identity.page_size

    def _page_names(self, record: Record) -> list[bytes]:
        """Empty while there is no choice of rank to make."""
        if len(self._membership.ready("decode", "null")) < 2:
            return []
        request, size = record.request, self._page_size
        last, last_names = self._last_named
        if last and last.tokens is request.tokens and last.cache_salt == request.cache_salt and not record.page_names:
            record.page_names = last_names  # another sample of the same prompt
        names = record.page_names
        if ends := range((len(names) + 1) * size, record.position, size):
            tokens, names = record.all_tokens(), [chain_start("", request.cache_salt), *names]
            for end in ends:
                names.append(chain_next(names[-1], tokens[end - size : end]))
            record.page_names = names[1:]
        if not record.tokens:
            self._last_named = request, record.page_names
        return record.page_names

    def _remember(self, member: Member, names: list[bytes]) -> None:
        pages = self._pages.setdefault(member, OrderedDict())
        for name in reversed(names):  # as a pool does, so that a chain is forgotten from its end
            pages[name] = None
            pages.move_to_end(name)
        while len(pages) > min(member.stats.pages_total, MOST_REMEMBERED_PAGES):
            pages.popitem(last=False)


def _arrival(record: Record) -> int:
    return record.request.arrival


def _is_full(member: Member) -> bool:
    stats = member.stats
    # Admission keeps a rolling page to spare for each row, and a pool of snapshots is small.
    lacks_rolling = 0 < _FULL_POOL * stats.rolling_pages_total < stats.rolling_pages_in_use + 2 * stats.running
    return stats.queued > 0 and (stats.pages_in_use > _FULL_POOL * stats.pages_total or lacks_rolling)
