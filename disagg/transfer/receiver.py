"""A decode worker's side of the KV transfer: asks prefill workers for the missing pages. No I/O and no clock."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from math import inf
from sys import maxsize

from disagg import wire
from disagg.transfer import messages
from disagg.transfer.choice import PrefillChoice
from disagg.transfer.fabric import Fabric, Unreadable
from disagg.transfer.payloads import PageStore, Payloads
from engine.identity import adapted
from engine.schedule.prefix_cache import KvTransfer
from engine.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)

CREDIT_BYTES = 64 << 20  # on their way for each transfer, or one page if that is more
_DIRECT_CREDITS = 8  # times that, for pages that wait in the sender's pool and so fill no buffer
KEEPALIVE_SECONDS = 0.5
_MOST_DOUBLINGS = 8  # of the time for which a peer's pages are sent, after one could not be read


@dataclass
class _Fetch:
    transfer: KvTransfer
    start: int  # its first page; those before can be lent
    endpoint: str
    began: float
    last_heard: float
    last_spoke: float
    has_credit: bool
    is_direct: bool
    awaited: int = 0  # its pages in the backlog of its endpoint
    tokens_computed: int = 0
    was_offered: bool = False  # the sender, too, can do without sending


class KvReceiver:
    def __init__(
        self,
        scheduler: Scheduler,
        store: PageStore,
        send: Callable[[str, wire.Message], object],
        threshold: int,
        timeout: float,
        nominal_bytes: tuple[int, int] | None = None,
        fabric: Fabric | None = None,
    ) -> None:
        self.counters: Counter[str] = Counter()
        self.observations: list[tuple[str, float]] = []
        self._scheduler, self._cache, self._send = scheduler, scheduler.cache, send
        self._identity = scheduler.identity
        self._threshold, self._timeout = threshold, timeout
        self._fetches: dict[int, _Fetch] = {}
        self._without_credit: deque[int] = deque()
        self._choice, self._fabric = PrefillChoice(), fabric
        self._failed_reads: dict[str, tuple[int, float]] = {}  # how many in a row, and when to try again
        self._shunned_until: dict[str, float] = {}  # for each prefill worker that the router lists
        self._payloads = Payloads(scheduler.cache, store, nominal_bytes)

    def set_endpoints(self, endpoints: list[str], now: float, backlogs: Mapping[str, int] | None = None) -> None:
        """`backlogs` are the pages that each has yet to compute, for the whole fleet."""
        for endpoint in sorted(self._shunned_until.keys() - endpoints):
            self._failed_reads.pop(endpoint, None)
            if self._fabric:
                self._fabric.forget(endpoint)
        self._shunned_until = {endpoint: self._shunned_until.get(endpoint, now) for endpoint in endpoints}
        self._choice.hear(backlogs or {})
        self.check(now)

    def stop(self, now: float) -> None:
        """Close every fetch, through no fault of its request, and ask for no more until there are endpoints again."""
        for fetch in list(self._fetches.values()):
            self._close(fetch, is_lost=False)
        self.set_endpoints([], now)
        self.begin(now)

    @property
    def has_new_transfers(self) -> bool:
        return next(self._new_transfers(), None) is not None

    def begin(self, now: float, between_steps: bool = True) -> None:
        """Ask for new transfers. They get credit only between steps, when no step in flight has used their pages."""
        while between_steps and self._without_credit:
            if fetch := self._fetches.get(self._without_credit.popleft()):
                fetch.has_credit = True
                self._grant(fetch, now)
        new = list(self._new_transfers())
        usable = [endpoint for endpoint, until in self._shunned_until.items() if until <= now] if new else []
        for transfer in reversed(new):
            if usable:
                self._ask(transfer, usable, now, has_credit=between_steps)
            else:
                self._cache.abandon(transfer)

    def check(self, now: float) -> None:
        """Close fetches that nobody waits for, and give up those whose prefill worker is gone or silent."""
        if self._identity != self._scheduler.identity:  # a worker that changed its weights first was not at fault
            self._identity, self._shunned_until = self._scheduler.identity, dict.fromkeys(self._shunned_until, now)
        for fetch in list(self._fetches.values()):
            if fetch.transfer.id not in self._cache.transfers or fetch.endpoint not in self._shunned_until:
                self._close(fetch)
            elif now - fetch.last_heard > self._timeout:
                self._give_up(fetch, "it is silent", now)
            elif now - fetch.last_spoke > KEEPALIVE_SECONDS:
                self._grant(fetch, now)
        self._cache.transfer_threshold = (
            self._threshold if min(self._shunned_until.values(), default=inf) <= now else None
        )

    def receive(self, endpoint: str, message: messages.ToDecode, payload: memoryview, now: float) -> None:
        fetch = self._fetches.get(message.transfer)
        if not fetch or fetch.endpoint != endpoint or fetch.transfer.id not in self._cache.transfers:
            return
        transfer = fetch.transfer
        if isinstance(message, messages.NoSuchTransfer):
            self._give_up(fetch, "it has dropped a transfer", now)
        elif isinstance(message, messages.Borrow):
            self._lend(fetch, message)
        elif message.first > transfer.first or not self._is_whole(message, payload, fetch):
            self._give_up(fetch, "its pages are out of order or cut short", now)
        elif message.first == transfer.first:
            fetch.last_heard = now
            fetch.tokens_computed += message.tokens_computed
            transfer.seq.tokens_computed += message.tokens_computed
            self.counters["remote_prefill_tokens"] += message.tokens_computed
            if message.count > 0:
                self._take(fetch, message, payload, now)

    def _new_transfers(self) -> Iterator[KvTransfer]:
        """Newest first. The cache keeps them in order, and `begin` leaves none behind."""
        return takewhile(lambda transfer: transfer.id not in self._fetches, reversed(self._cache.transfers.values()))

    def _ask(self, transfer: KvTransfer, usable: list[str], now: float, has_credit: bool) -> None:
        seq, size = transfer.seq, self._cache.page_size
        endpoint = self._choice.choose(usable, seq.page_names(0, transfer.end, size), transfer.first)
        fetch = _Fetch(transfer, transfer.first, endpoint, now, now, now, has_credit, self._may_read(endpoint, now))
        self._fetches[transfer.id] = fetch
        self._await(fetch, len(transfer.pages))
        if not has_credit:
            self._without_credit.append(transfer.id)
        request, tokens, credit = seq.request, seq.tokens[: transfer.end * size + 1], self._credit(fetch)
        log.debug("request %r: fetching %d pages from %s", request.id, len(transfer.pages), endpoint)
        identity = adapted(self._scheduler.identity, seq.params.adapter)
        wanted = tokens, request.cache_salt, request.arrival, transfer.first, credit, identity
        readers = self._fabric.ranks if self._fabric and fetch.is_direct else 0
        self._send(endpoint, messages.Fetch(transfer.id, *wanted, request.id, readers, seq.params.adapter))

    def _await(self, fetch: _Fetch, pages: int) -> None:
        self._choice.count(fetch.endpoint, pages - fetch.awaited)
        fetch.awaited = pages

    def _is_whole(self, message: messages.Pages, payload: memoryview, fetch: _Fetch) -> bool:
        places, end = range(message.first, message.first + min(message.count, maxsize)), fetch.transfer.end
        if not (offer := message.offer):
            return len(payload) == self._payloads.size(places, end)
        pages = sum(self._payloads.counts(places, end))
        return fetch.is_direct and len(offer.addresses) == len(offer.checksums) == pages

    def _take(self, fetch: _Fetch, message: messages.Pages, payload: memoryview, now: float) -> None:
        transfer, credit = fetch.transfer, self._credit(fetch)
        if not message.offer:
            self.counters["kv_transfer_bytes"] += len(payload)
            self._payloads.write(transfer, message.count, payload)
        elif self._read(fetch, message.offer, message.count, now):
            fetch.was_offered = True
        else:
            self._close(fetch, is_lost=False)  # its request asks again, and the prefill worker still has the pages
            return
        self._await(fetch, len(transfer.pages))
        if not transfer.pages:
            self.observations.append(("transfer_seconds", now - fetch.began))
            self._choice.learn(fetch.tokens_computed / ((transfer.end - fetch.start) * self._cache.page_size))
        elif self._credit(fetch) > credit:
            self._grant(fetch, now)

    def _may_read(self, endpoint: str, now: float) -> bool:
        return self._fabric is not None and now >= self._failed_reads.get(endpoint, (0, -inf))[1]

    def _read(self, fetch: _Fetch, offer: messages.Offer, count: int, now: float) -> bool:
        """Take the transfer's next `count` pages, or as many as it still wants."""
        transfer, endpoint = fetch.transfer, fetch.endpoint
        if not (self._fabric and self._may_read(endpoint, now)):
            return False
        wanted = range(transfer.first, transfer.first + min(count, len(transfer.pages)))
        pages = self._payloads.targets(transfer, len(wanted))
        try:
            if any(pages):
                self._fabric.read(endpoint, offer, pages)
        except Unreadable as error:
            failures = self._failed_reads.get(endpoint, (0, 0.0))[0]
            seconds = self._timeout * 2 ** min(failures, _MOST_DOUBLINGS)
            log.warning("cannot read the pages at %s (%s), so they go through ZMQ for %g s", endpoint, error, seconds)
            self._failed_reads[endpoint] = failures + 1, now + seconds
            self.counters["kv_failed_reads"] += 1
            return False
        self._failed_reads.pop(endpoint, None)
        size = self._payloads.size(wanted, transfer.end)
        self.counters.update(kv_transfer_bytes=size, kv_direct_bytes=size)
        self._cache.filled(transfer, len(wanted))
        return True

    def _lend(self, fetch: _Fetch, borrow: messages.Borrow) -> None:
        table, end, data = fetch.transfer.seq.table, fetch.start, b""
        stop = min(borrow.first + borrow.count, self._payloads.reach(borrow.first, end, CREDIT_BYTES))
        if table and self._payloads.has(table, places := range(borrow.first, stop), end):
            data = bytes(self._payloads.read(table, [places], end)[0])
        else:
            places = range(0)
        self.counters["kv_lent_bytes"] += len(data)
        self._send(fetch.endpoint, messages.Lent(borrow.loan, borrow.first, data, len(places)))

    def _grant(self, fetch: _Fetch, now: float) -> None:
        fetch.last_spoke = now
        received = fetch.transfer.first if fetch.was_offered else 0
        self._send(fetch.endpoint, messages.Credit(fetch.transfer.id, self._credit(fetch), received))

    def _credit(self, fetch: _Fetch) -> int:
        """It grows in strides, so that the prefill worker reads many pages in one copy."""
        first, end = fetch.transfer.first, fetch.transfer.end
        size = CREDIT_BYTES * (_DIRECT_CREDITS if fetch.was_offered else 1)
        return self._payloads.reach(first, end, size, in_strides=True) if fetch.has_credit else first

    def _give_up(self, fetch: _Fetch, why: str, now: float) -> None:
        log.warning("avoiding the prefill worker at %s for %g s: %s", fetch.endpoint, self._timeout, why)
        self._shunned_until[fetch.endpoint] = now + self._timeout
        self._close(fetch)

    def _close(self, fetch: _Fetch, is_lost: bool = True) -> None:
        del self._fetches[fetch.transfer.id]
        self._await(fetch, 0)
        if fetch.transfer.id in self._cache.transfers:
            self._cache.abandon(fetch.transfer)
            fetch.transfer.seq.lost_transfers += is_lost
        if fetch.endpoint in self._shunned_until:
            self._send(fetch.endpoint, messages.Close(fetch.transfer.id))
