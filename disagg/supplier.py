"""A prefill worker's side of the KV transfer: computes fills and sends each page once sealed. No I/O and no clock."""

from collections.abc import Callable
from dataclasses import dataclass

from disagg import wire
from disagg.fetcher import PageStore
from engine.errors import RequestError
from engine.request import Request, SamplingParams, check_request
from engine.schedule.job import Job
from engine.schedule.scheduler import Scheduler

MESSAGE_BYTES = 2 << 20  # small enough that the sender's copy, the socket's and the receiver's overlap
MOST_FILLS = 1 << 16
_NO_SAMPLING = SamplingParams(max_new_tokens=0)


@dataclass
class _Order:
    peer: str
    fill: int
    job: Job
    sent: int
    credit: int
    last_heard: float
    tokens_reported: int = 0


class Supplier:
    def __init__(
        self,
        scheduler: Scheduler,
        store: PageStore,
        send: Callable[[str, wire.Message, memoryview | None], bool],
        vocab_size: int,
        timeout: float,
    ) -> None:
        self._scheduler, self._store, self._send = scheduler, store, send
        self._vocab_size, self._timeout = vocab_size, timeout
        self._batch = max(1, MESSAGE_BYTES // store.page_bytes)
        self._orders: dict[tuple[str, int], _Order] = {}

    def receive(self, peer: str, message: wire.ToPrefill, now: float) -> None:
        order = self._orders.get((peer, message.fill))
        match message:
            case wire.Fetch() if not order and self._can_serve(message):
                tokens, id = message.tokens, f"{peer}/{message.fill}"
                request = Request(id, tokens, len(tokens), _NO_SAMPLING, message.arrival, 0, message.cache_salt)
                job = self._scheduler.add(request, keep_pages=True)
                self._orders[peer, message.fill] = _Order(peer, message.fill, job, message.first, message.credit, now)
            case wire.Credit() if order:
                order.last_heard = now
                if message.credit <= order.credit:
                    self._tell(order, wire.Pages(order.fill, order.sent))
                order.credit = max(order.credit, message.credit)
            case wire.Close() if order:
                self._drop(order)
            case wire.Fetch() | wire.Credit() if not order:
                self._send(peer, wire.NoSuchFill(message.fill), None)

    def supply(self, now: float) -> None:
        """Send what is sealed and within credit, and drop the orders of silent peers."""
        for order in list(self._orders.values()):
            if now - order.last_heard > self._timeout:
                self._drop(order)
            while (lease := order.job.lease) and order.sent < min(lease.sealed, order.credit):
                pages = lease.pages[order.sent : min(lease.sealed, order.credit, order.sent + self._batch)]
                computed = order.job.tokens_computed - order.tokens_reported
                self._tell(
                    order, wire.Pages(order.fill, order.sent, len(pages), computed), self._store.read_pages(pages)
                )
                order.sent, order.tokens_reported = order.sent + len(pages), order.job.tokens_computed

    def _can_serve(self, fetch: wire.Fetch) -> bool:
        try:
            check_request(fetch.tokens, _NO_SAMPLING, self._vocab_size, self._scheduler.limits.context_length)
        except RequestError:
            return False
        return fetch.first >= 0 and len(self._orders) < MOST_FILLS

    def _tell(self, order: _Order, message: wire.Pages, payload: memoryview | None = None) -> None:
        if not self._send(order.peer, message, payload):
            self._drop(order)

    def _drop(self, order: _Order) -> None:
        del self._orders[order.peer, order.fill]
        self._scheduler.abort(order.job.request.id)
