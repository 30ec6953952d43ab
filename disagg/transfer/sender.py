"""A prefill worker's side of the KV transfer: computes pages and sends each once sealed. No I/O and no clock."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from sys import maxsize

from disagg import wire
from disagg.transfer import messages
from disagg.transfer.fabric import Fabric
from disagg.transfer.offers import Offers
from disagg.transfer.payloads import PageStore, Payloads
from engine.errors import RequestError
from engine.identity import adapted
from engine.request import Request, SamplingParams, check_request
from engine.schedule.prefix_cache import KvTransfer
from engine.schedule.scheduler import Scheduler
from engine.schedule.sequence import BlockTable, Sequence

log = logging.getLogger(__name__)

READ_BYTES = 32 << 20  # taken from the device at a time, since the host waits for each copy
MESSAGE_BYTES = 2 << 20  # small enough that the socket's copy and the receiver's overlap
LOAN_BYTES = 16 << 20  # asked for at a time
MOST_TRANSFERS = 1 << 16
_NO_SAMPLING = SamplingParams(max_new_tokens=0)


@dataclass
class _Order:
    peer: str
    transfer: int
    seq: Sequence
    sent: int
    credit: int
    last_heard: float
    is_direct: bool
    tokens_reported: int = 0


@dataclass
class _Loan:
    """Pages on their way back from an order's decode worker, such as those of a conversation's last reply."""

    order: _Order
    transfer: KvTransfer
    asked: float = 0.0


class KvSender:
    def __init__(
        self,
        scheduler: Scheduler,
        store: PageStore,
        send: Callable[[str, wire.Message, memoryview | None], bool],
        vocab_size: int,
        timeout: float,
        nominal_bytes: tuple[int, int] | None = None,
        fabric: Fabric | None = None,
        counters: Counter[str] | None = None,
    ) -> None:
        self.counters = Counter[str]() if counters is None else counters
        self.offers = Offers(scheduler.cache, fabric, timeout, self.counters) if fabric else None
        self._scheduler, self._send = scheduler, send
        self._vocab_size, self._timeout = vocab_size, timeout
        self._identity = scheduler.identity
        self._orders: dict[tuple[str, int], _Order] = {}
        self._loans: dict[int, _Loan] = {}
        self._payloads = Payloads(scheduler.cache, store, nominal_bytes)
        self._is_serving = True

    @property
    def backlog(self) -> int:
        """Pages yet to be computed. Those of a queued order count even if they will be found in the cache."""
        size = self._scheduler.cache.page_size
        return sum(
            max(0, order.seq.bootstrap_end // size - max(order.sent, order.seq.table.sealed if order.seq.table else 0))
            for order in self._orders.values()
        )

    def set_serving(self, is_serving: bool) -> None:
        """One that does not serve refuses every fetch, so that its decode worker turns to another at once."""
        if self._is_serving and not is_serving:
            for order in list(self._orders.values()):
                self._send(order.peer, messages.NoSuchTransfer(order.transfer), None)
                self._drop(order)
            self.borrow(0.0)  # with no order left, it abandons the loans that it had not asked for yet
        self._is_serving = is_serving

    def receive(self, peer: str, message: messages.ToPrefill, now: float) -> None:
        self._drop_outdated()
        if isinstance(message, messages.Lent):
            self._take_lent(peer, message, now)
            return
        if self.offers and not isinstance(message, messages.Fetch):
            received = message.received if isinstance(message, messages.Credit) else inf
            self.offers.release(peer, message.transfer, received, now)
        order = self._orders.get((peer, message.transfer))
        match message:
            case messages.Fetch() if not order and self._is_serving and self._can_serve(message):
                tokens, id = message.tokens, f"{peer}/{message.transfer}"
                params = SamplingParams(max_new_tokens=0, adapter=message.adapter)
                request = Request(id, tokens, len(tokens), params, message.arrival, 0, message.cache_salt)
                seq = self._scheduler.add(request, keep_pages=True)
                seq.pages_on_offer = message.first
                is_direct = self.offers is not None and message.readers == self.offers.fabric.ranks
                order = _Order(peer, message.transfer, seq, message.first, message.credit, now, is_direct)
                self._orders[peer, message.transfer] = order
                log.debug("request %r: computing %d tokens for %s", message.request, len(tokens) - 1, peer)
            case messages.Credit() if order:
                order.last_heard = now
                if message.credit <= order.credit:
                    self._tell(order, messages.Pages(order.transfer, order.sent))
                order.credit = max(order.credit, message.credit)
            case messages.Close() if order:
                self._drop(order)
            case messages.Fetch() | messages.Credit() if not order:
                self._send(peer, messages.NoSuchTransfer(message.transfer), None)

    def borrow(self, now: float) -> None:
        """Ask for the cache's new transfers. Call it between steps: by then no step in flight has used their pages."""
        cache = self._scheduler.cache
        new = [each for each in cache.transfers.values() if each.id not in self._loans]
        orders = {order.seq: order for order in self._orders.values()} if new else {}
        for transfer in new:
            if order := orders.get(transfer.seq):
                self._loans[transfer.id] = _Loan(order, transfer)
                self._ask(self._loans[transfer.id], now)
            elif transfer.id in cache.transfers:
                cache.abandon(transfer)

    def supply(self, now: float) -> None:
        """Send what is sealed and within credit, and drop the orders of silent peers."""
        self._drop_outdated()
        if self.offers:
            self.offers.expire(now)
        for loan in list(self._loans.values()):
            if loan.transfer.id not in self._scheduler.cache.transfers or now - loan.asked > self._timeout:
                self._end_loan(loan)
        for order in list(self._orders.values()):
            if now - order.last_heard > self._timeout:
                self._drop(order)
            elif order.seq.request.id not in self._scheduler.seqs:  # this rank could not get its adapter
                self._send(order.peer, messages.NoSuchTransfer(order.transfer), None)
                self._drop(order)
            while (table := order.seq.table) and order.sent < min(table.sealed, order.credit):
                if self.offers and order.is_direct:
                    self._offer_pages(order, table, self.offers, now)
                else:
                    self._send_pages(order, table)

    def _offer_pages(self, order: _Order, table: BlockTable, offers: Offers, now: float) -> None:
        reach = self._payloads.reach(order.sent, table.shared, READ_BYTES * offers.fabric.ranks)
        stop = min(table.sealed, order.credit, reach)
        pages = self._payloads.sources(table, places := range(order.sent, stop), table.shared)
        if self._hand_over(order, places, offer=offers.fabric.offer(pages)):
            offers.hold(order.peer, order.transfer, stop, pages, now)

    def _send_pages(self, order: _Order, table: BlockTable) -> None:
        end, runs, start = table.shared, [], order.sent
        stop = min(table.sealed, order.credit, self._payloads.reach(start, end, READ_BYTES))
        while start < stop:
            runs.append(range(start, start := min(stop, self._payloads.reach(start, end, MESSAGE_BYTES))))
        for places, payload in zip(runs, self._payloads.read(table, runs, end), strict=True):
            if not self._hand_over(order, places, payload):
                return

    def _hand_over(
        self, order: _Order, places: range, payload: memoryview | None = None, offer: messages.Offer | None = None
    ) -> bool:
        computed = order.seq.tokens_computed - order.tokens_reported
        order.sent, order.tokens_reported = places.stop, order.seq.tokens_computed
        return self._tell(order, messages.Pages(order.transfer, places.start, len(places), computed, offer), payload)

    def _ask(self, loan: _Loan, now: float) -> None:
        loan.asked, first, end = now, loan.transfer.first, loan.transfer.end
        count = min(end, self._payloads.reach(first, end, LOAN_BYTES)) - first
        self._tell(loan.order, messages.Borrow(loan.order.transfer, loan.transfer.id, first, count))

    def _take_lent(self, peer: str, lent: messages.Lent, now: float) -> None:
        loan = self._loans.get(lent.loan)
        if (
            not loan
            or loan.order.peer != peer
            or loan.transfer.id not in self._scheduler.cache.transfers
            or lent.first != loan.transfer.first
        ):
            return
        places = range(lent.first, lent.first + min(lent.count, maxsize))
        if is_whole := bool(places) and len(lent.data) == self._payloads.size(places, loan.transfer.end):
            self._payloads.write(loan.transfer, lent.count, memoryview(bytearray(lent.data)))
        if is_whole and loan.transfer.pages:
            self._ask(loan, now)
        else:
            self._end_loan(loan)

    def _end_loan(self, loan: _Loan) -> None:
        """Whatever has not come is computed here."""
        del self._loans[loan.transfer.id]
        if loan.transfer.id in self._scheduler.cache.transfers:
            loan.order.seq.pages_on_offer = 0
            self._scheduler.cache.abandon(loan.transfer)

    def _drop_outdated(self) -> None:
        """Pages of two sets of weights must never meet in one transfer."""
        if self._identity != self._scheduler.identity:
            self._identity = self._scheduler.identity
            for order in list(self._orders.values()):
                self._drop(order)

    def _can_serve(self, fetch: messages.Fetch) -> bool:
        try:
            check_request(fetch.tokens, _NO_SAMPLING, self._vocab_size, self._scheduler.limits.context_length)
        except RequestError:
            return False
        is_ours = fetch.identity == adapted(self._identity, fetch.adapter)
        return is_ours and fetch.first >= 0 and len(self._orders) < MOST_TRANSFERS

    def _tell(self, order: _Order, message: wire.Message, payload: memoryview | None = None) -> bool:
        if not (sent := self._send(order.peer, message, payload)):
            self._drop(order)
        return sent

    def _drop(self, order: _Order) -> None:
        del self._orders[order.peer, order.transfer]
        for loan in [each for each in self._loans.values() if each.order is order]:
            self._end_loan(loan)
        self._scheduler.abort(order.seq.request.id)
