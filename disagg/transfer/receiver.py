"""A decode worker's side of the KV transfer: asks prefill workers for the missing pages. No I/O and no clock."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from sys import maxsize

from disagg import wire
from disagg.transfer import messages
from disagg.transfer.payloads import PageStore, Payloads
from engine.schedule.prefix_cache import KvTransfer
from engine.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)

CREDIT_BYTES = 64 << 20  # on their way for each transfer, or one page if that is more
KEEPALIVE_SECONDS = 0.5


@dataclass
class _Fetch:
    transfer: KvTransfer
    start: int  # its first page; those before can be lent
    endpoint: str
    began: float
    last_heard: float
    last_spoke: float
    has_credit: bool


class KvReceiver:
    def __init__(
        self,
        scheduler: Scheduler,
        store: PageStore,
        send: Callable[[str, wire.Message], object],
        threshold: int,
        timeout: float,
        nominal_bytes: tuple[int, int] | None = None,
    ) -> None:
        self.counters: Counter[str] = Counter()
        self.observations: list[tuple[str, float]] = []
        self._scheduler, self._cache, self._send = scheduler, scheduler.cache, send
        self._identity = scheduler.identity
        self._threshold, self._timeout = threshold, timeout
        self._fetches: dict[int, _Fetch] = {}
        self._shunned_until: dict[str, float] = {}  # for each prefill worker that the router lists
        self._payloads = Payloads(scheduler.cache, store, nominal_bytes)

    def set_endpoints(self, endpoints: list[str], now: float) -> None:
        self._shunned_until = {endpoint: self._shunned_until.get(endpoint, now) for endpoint in endpoints}
        self.check(now)

    def stop(self, now: float) -> None:
        """Close every fetch, through no fault of its request, and ask for no more until there are endpoints again."""
        for fetch in list(self._fetches.values()):
            self._close(fetch, is_lost=False)
        self.set_endpoints([], now)
        self.begin(now)

    @property
    def has_new_transfers(self) -> bool:
        return not self._cache.transfers.keys() <= self._fetches.keys()

    def begin(self, now: float, between_steps: bool = True) -> None:
        """Ask for new transfers. They get credit only between steps, when no step in flight has used their pages."""
        for fetch in self._fetches.values():
            if between_steps and not fetch.has_credit:
                fetch.has_credit = True
                self._grant(fetch, now)
        for transfer in [each for each in self._cache.transfers.values() if each.id not in self._fetches]:
            if not (usable := self._usable(now)):
                self._cache.abandon(transfer)
                continue
            backlog = Counter[str]()
            for fetch in self._fetches.values():
                backlog[fetch.endpoint] += len(fetch.transfer.pages)
            # Among equals, every decode rank sends one prefix to the same prefill worker, which may still have it.
            turn = int.from_bytes(transfer.seq.page_names(0, 1, self._cache.page_size)[0]) % len(usable)
            endpoint = min(usable[turn:] + usable[:turn], key=backlog.__getitem__)
            fetch = _Fetch(transfer, transfer.first, endpoint, now, now, now, has_credit=between_steps)
            self._fetches[transfer.id] = fetch
            request, end = transfer.seq.request, transfer.end * self._cache.page_size
            tokens, credit = transfer.seq.tokens[: end + 1], self._credit(fetch)
            log.debug("request %r: fetching %d pages from %s", request.id, len(transfer.pages), endpoint)
            salt, identity = request.cache_salt, self._scheduler.identity
            self._send(
                endpoint,
                messages.Fetch(
                    transfer.id, tokens, salt, request.arrival, transfer.first, credit, identity, request.id
                ),
            )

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
        elif message.first > transfer.first or len(payload) != self._size(message, transfer):
            self._give_up(fetch, "its pages are out of order or cut short", now)
        elif message.first == transfer.first:
            fetch.last_heard = now
            transfer.seq.tokens_computed += message.tokens_computed
            self.counters["remote_prefill_tokens"] += message.tokens_computed
            self.counters["kv_transfer_bytes"] += len(payload)
            if message.count > 0:
                credit = self._credit(fetch)
                self._payloads.write(transfer, message.count, payload)
                if not transfer.pages:
                    self.observations.append(("transfer_seconds", now - fetch.began))
                elif self._credit(fetch) > credit:
                    self._grant(fetch, now)

    def _size(self, message: messages.Pages, transfer: KvTransfer) -> int:
        return self._payloads.size(range(message.first, message.first + min(message.count, maxsize)), transfer.end)

    def _lend(self, fetch: _Fetch, borrow: messages.Borrow) -> None:
        table, end, data = fetch.transfer.seq.table, fetch.start, b""
        stop = min(borrow.first + borrow.count, self._payloads.reach(borrow.first, end, CREDIT_BYTES))
        if table and self._payloads.has(table, places := range(borrow.first, stop), end):
            data = bytes(self._payloads.read(table, [places], end)[0])
        else:
            places = range(0)
        self.counters["kv_lent_bytes"] += len(data)
        self._send(fetch.endpoint, messages.Lent(borrow.loan, borrow.first, data, len(places)))

    def _usable(self, now: float) -> list[str]:
        return [endpoint for endpoint, until in self._shunned_until.items() if until <= now]

    def _grant(self, fetch: _Fetch, now: float) -> None:
        fetch.last_spoke = now
        self._send(fetch.endpoint, messages.Credit(fetch.transfer.id, self._credit(fetch)))

    def _credit(self, fetch: _Fetch) -> int:
        """It grows in strides, so that the prefill worker reads many pages in one copy."""
        first, end = fetch.transfer.first, fetch.transfer.end
        return self._payloads.reach(first, end, CREDIT_BYTES, in_strides=True) if fetch.has_credit else first

    def _give_up(self, fetch: _Fetch, why: str, now: float) -> None:
        log.warning("avoiding the prefill worker at %s for %g s: %s", fetch.endpoint, self._timeout, why)
        self._shunned_until[fetch.endpoint] = now + self._timeout
        self._close(fetch)

    def _close(self, fetch: _Fetch, is_lost: bool = True) -> None:
        del self._fetches[fetch.transfer.id]
        if fetch.transfer.id in self._cache.transfers:
            self._cache.abandon(fetch.transfer)
            fetch.transfer.seq.lost_transfers += is_lost
        if fetch.endpoint in self._shunned_until:
            self._send(fetch.endpoint, messages.Close(fetch.transfer.id))
