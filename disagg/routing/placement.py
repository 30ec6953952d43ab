"""Which decode rank serves each request, and which requests wait at the router. No I/O and no clock.

A router knows of its own requests at once, and of other routers' as soon as their rank has reported them.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Container
from functools import lru_cache

from xxhash import xxh3_64_intdigest

from disagg import wire
from disagg.recent import Recent
from disagg.routing.membership import Member, Membership
from disagg.routing.record import Record
from engine.cache.pages import chain_next, chain_start
from engine.identity import Identity, adapted
from engine.request import Request

log = logging.getLogger(__name__)

MOST_REMEMBERED_PAGES = 1 << 17  # for each rank
MOST_EXTRA_REQUESTS = 32  # that a rank is given for the sake of its cache, beyond one and a half times the least load
_TOKENS_PER_EXTRA_REQUEST = 16
_MOST_SLACK, _TOKENS_PER_SLACK = 2, 256  # extra requests that a rank is given so that routers agree on it
_FULL_POOL = 0.9


class Placement:
    def __init__(self, membership: Membership, tell: Callable[[Member, wire.Command], None]) -> None:
        self.held: dict[str, Record] = {}
        self._membership, self._tell = membership, tell
        self._placed: dict[Member, dict[str, Record]] = {}
        # What each rank's cache is likely to hold, least recently used first. A wrong guess costs only time.
        self._pages: dict[Member, Recent[bytes, None]] = {}
        self._isolated: Record | None = None
        self._asked: list[Member] = []  # to turn other routers out, for the isolated request
        self._ticket = 0
        self._claimed: dict[Member, str] = {}  # by other routers: the rank that said so, and its worker
        self._last_named: tuple[Request | None, str, list[bytes]] = None, "", []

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
            self._remember(member, self._page_names(record, member))
            del self._placed[member][record.request.id]
            record.worker = None
        self.held.pop(record.request.id, None)

    def notice(self, member: Member, cached: list[list[bytes]]) -> None:
        """A rank has said what is on it that we did not send."""
        for names in cached:
            self._remember(member, names)
        if member.others and member.others.is_claimed:
            self._claimed[member] = member.info.worker
        else:
            self._claimed.pop(member, None)

    def is_claimed(self, member: Member) -> bool:
        return member in self._claimed

    def forget_pages(self) -> None:
        for pages in self._pages.values():
            pages.clear()

    def forget(self, member: Member) -> None:
        """Its requests have been taken back."""
        self._placed.pop(member, None)
        self._pages.pop(member, None)
        self._claimed.pop(member, None)
        if member in self._asked:
            self._withdraw()

    def dispatch(self) -> None:
        """Place the held requests, oldest first. One suspect at a time gets a whole worker until its next token."""
        if not (self.held or self._asked) or not (ranks := self._membership.ready("decode", "null")):
            return
        if not (self._isolated and self._isolated.worker and self._isolated.is_suspect):
            suspects = (record for record in self.held.values() if record.is_suspect)
            self._isolated = min(suspects, key=_arrival, default=None)
            if not self._isolated:
                self._withdraw()
            elif member := self._reserve(ranks):
                self._isolate(self._isolated, member)
        if taken := self._taken_workers():
            ranks = [each for each in ranks if each.info.worker not in taken]
        for record in sorted(self.held.values(), key=_arrival) if ranks else ():
            if not record.is_suspect:
                names = self._page_names(record, ranks[0])
                self._place(record, member := self._choose(ranks, record, names))
                if self._hits(member, names) < len(names):
                    self._remember(member, names)

    def _reserve(self, ranks: list[Member]) -> Member | None:
        """A rank for a suspect, once no other router's request could get it blamed.

        Routers queue at a worker's first rank, and only the one whose turn it is asks the others.
        """
        if not (self._asked and self._asked[0] in ranks):
            self._withdraw()
            firsts = [each for each in ranks if not (each.others and each.info.rank)]
            member = min(firsts, key=lambda each: (each in self._claimed, self._load(each)), default=None)
            if not (member and member.others):
                return member
            self._ticket += 1
            self._ask(member)
        first = self._asked[0]
        for rank in self._membership.ranks_of(first.info.worker) if self._has_granted(first) else ():
            if rank.registration and rank not in self._asked:
                self._ask(rank)
        return first if all(map(self._has_granted, self._asked)) else None

    def _ask(self, member: Member) -> None:
        self._asked.append(member)
        self._tell(member, wire.Claim(self._ticket))

    def _has_granted(self, member: Member) -> bool:
        return not member.others or member.others.granted == self._ticket

    def _withdraw(self) -> None:
        while self._asked:
            self._tell(self._asked.pop(), wire.Claim(0))

    def _taken_workers(self) -> list[str]:
        own = self._asked[0] if self._asked else self._isolated and self._isolated.worker
        return [*self._claimed.values(), *([own.info.worker] if own else [])]

    def _isolate(self, record: Record, member: Member) -> None:
        log.warning("request %r was on %d lost workers; running it alone", record.request.id, record.crashes)
        for rank in self._membership.ranks_of(member.info.worker):  # they die together
            for other in self.on(rank):
                self.take_back(other)
        self._place(record, member)

    def _choose(self, ranks: list[Member], record: Record, names: list[bytes]) -> Member:
        """The rank that has most of its prefix, among those that are not overloaded.

        Routers that get one new prefix before any rank has reported it agree on a rank by rendezvous hashing.
        """
        if len(ranks) == 1:
            return ranks[0]
        loads = list(map(self._load, ranks))
        least, first = min(loads), names[0] if names else None
        slack = min(_MOST_SLACK, len(names) * self._page_size // _TOKENS_PER_SLACK) if ranks[0].others else 0
        ranks = [  # any other is busier than these, and has nothing to make up for it
            rank
            for rank, load in zip(ranks, loads, strict=True)
            if load <= least + slack or first in self._pages.get(rank, ())
        ]
        hits = {rank: self._hits(rank, names) for rank in ranks}
        idlest = min(ranks, key=lambda rank: (self._load(rank), -hits[rank]))

        def can_take(rank: Member) -> bool:
            extra = (hits[rank] - hits[idlest]) * self._page_size // _TOKENS_PER_EXTRA_REQUEST
            if record.request.params.choice:  # a prompt's samples share one prefill
                extra = MOST_EXTRA_REQUESTS
            most = 1.5 * self._load(idlest) + max(slack, min(extra, MOST_EXTRA_REQUESTS))
            return self._load(rank) <= most and (_is_full(idlest) or not _is_full(rank))

        def order(rank: Member) -> tuple[int, ...]:
            return -hits[rank], self._load(rank), self._needs_slot(rank, record), len(self._pages.get(rank, ()))

        allowed = [rank for rank in ranks if rank is idlest or can_take(rank)]
        best = min(allowed, key=order)
        found = hits[best]
        if not best.others or found == len(names):
            return best
        most = self._load(best) + min(slack, (len(names) - found) * self._page_size // _TOKENS_PER_SLACK)
        equals = (rank for rank in allowed if hits[rank] == found and self._load(rank) <= most)
        return max(equals, key=lambda rank: xxh3_64_intdigest(names[found] + rank.id.encode()))

    def _needs_slot(self, member: Member, record: Record) -> bool:
        """For its adapter, which none of our requests there uses."""
        adapter = record.request.params.adapter
        return bool(adapter) and all(each.request.params.adapter != adapter for each in self.on(member))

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
        if record.served_by[-1:] != [member.info.worker]:
            record.served_by.append(member.info.worker)
        self._tell(member, wire.Submit(record.request, record.number + 1 if member.others else 0))

    def _load(self, member: Member) -> int:
        return len(self._placed.get(member, ())) + (member.others.requests if member.others else 0)

    @property
    def _page_size(self) -> int:
        assert self._membership.identity
        return self._membership.identity.page_size

    def _page_names(self, record: Record, rank: Member) -> list[bytes]:
        """As that rank names them. Empty while there is no choice of rank to make."""
        if len(self._membership.ready("decode", "null")) < 2 or not rank.registration:
            return []
        request, size = record.request, self._page_size
        identity = adapted(_served(rank.registration.identity, rank.applied.weights), request.params.adapter)
        if record.named_under != identity:
            last, last_identity, last_names = self._last_named
            is_sample = last and last.tokens is request.tokens and last.cache_salt == request.cache_salt
            record.named_under = identity
            record.page_names = last_names if is_sample and last_identity == identity else []
        names = record.page_names
        if ends := range((len(names) + 1) * size, record.position, size):
            tokens, names = record.all_tokens(), [chain_start(identity, request.cache_salt), *names]
            for end in ends:
                names.append(chain_next(names[-1], tokens[end - size : end]))
            record.page_names = names[1:]
        if not record.tokens:
            self._last_named = request, identity, record.page_names
        return record.page_names

    def _remember(self, member: Member, names: list[bytes]) -> None:
        if member not in self._pages:
            self._pages[member] = Recent(min(member.stats.pages_total, MOST_REMEMBERED_PAGES))
        self._pages[member].note(reversed(names), None)  # as a pool does, so that a chain is forgotten from its end


@lru_cache(maxsize=16)
def _served(launched: Identity, weights: wire.Weights) -> str:
    return (launched.updated(weights.digest) if weights.file else launched).digest


def _arrival(record: Record) -> int:
    return record.request.arrival


def _is_full(member: Member) -> bool:
    stats = member.stats
    # Admission keeps a rolling page to spare for each row, and a pool of snapshots is small.
    lacks_rolling = 0 < _FULL_POOL * stats.rolling_pages_total < stats.rolling_pages_in_use + 2 * stats.running
    return stats.queued > 0 and (stats.pages_in_use > _FULL_POOL * stats.pages_total or lacks_rolling)
