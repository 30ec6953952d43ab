"""The router's decisions: admit requests, place them, keep their record, move them off a lost worker.

No I/O and no clock: messages come in through methods and go out through `send`.
"""

import logging
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from disagg import wire
from disagg.membership import Member, Membership
from engine.errors import RequestError
from engine.request import Burst, Finish, Request, SamplingParams, Tally, Token, check_request
from engine.settings import Settings

log = logging.getLogger(__name__)

HOLD_SECONDS = 60.0  # how long a request waits for a worker when all have been lost
MOST_FRUITLESS_MOVES = 4  # then the request itself is taken to be what kills its workers


class Overloaded(Exception):
    """Too many requests are open."""


class Unavailable(Exception):
    """No worker can serve a request now."""


class Record:
    """One request. A token exists once it has been appended here."""

    def __init__(self, id: str, request: Request) -> None:
        self.id = id
        self.request = request  # of the current attempt
        self.tokens: list[Token] = []
        self.scores: list[Token] = []
        self.tally = Tally()
        self.finish: Finish | None = None
        self.failovers = 0
        self.is_accepted = False
        self.worker: Member | None = None
        self.fruitless_moves = 0
        self.held_since = 0.0
        self.on_change: Callable[[], None] = lambda: None


class Fleet:
    def __init__(
        self, settings: Settings, tokenizer: str, send: Callable[[str, wire.Message | wire.Refused], bool]
    ) -> None:
        """`send` gives False if the worker's socket is closed."""
        self.membership = Membership(tokenizer, settings.context_length, settings.worker_timeout)
        self.counters = self.membership.counters
        self._send = send
        self._most_open = settings.max_queued_requests
        self._records: dict[str, Record] = {}  # by the id on the wire, which is never reused; oldest first
        self._by_id: dict[str, Record] = {}
        self._arrivals = count()
        self._unreachable: set[str] = set()

    @property
    def ready(self) -> bool:
        return bool(self.membership.ready("decode", "null"))

    def check(self, prompt: list[int], params: SamplingParams) -> int:
        """Gives the context length."""
        if not self.ready or not self.membership.context_length:
            raise Unavailable("no worker is ready")
        check_request(prompt, params, self.membership.vocab_size, self.membership.context_length)
        return self.membership.context_length

    def submit(self, id: str, prompt: list[int], params: SamplingParams, cache_salt: str, now: float) -> Record:
        room = self.check(prompt, params) - len(prompt)
        if id in self._by_id:
            raise RequestError("rid", "is already in use by a running request")
        if len(self._records) >= self._most_open:
            raise Overloaded(f"{self._most_open} requests are open")
        self.membership.context_is_fixed = True
        if params.max_new_tokens is None or params.max_new_tokens > room:
            params = replace(params, max_new_tokens=room)
        arrival = next(self._arrivals)
        request = Request(f"{id}#{arrival}", prompt, len(prompt), params, arrival, cache_salt=cache_salt)
        record = self._records[request.id] = self._by_id[id] = Record(id, request)
        self._place(record, now)
        self._bury_unreachable(now)
        return record

    def find(self, id: str) -> Record | None:
        return self._by_id.get(id)

    def end(self, record: Record, finish: Finish) -> None:
        """End a request from this side. Harmless if it has ended."""
        if record.finish:
            return
        if record.worker:
            self._tell(record.worker, wire.Abort(record.request.id))
        self._finish(record, finish)

    def end_all(self, finish: Finish) -> None:
        for record in list(self._records.values()):
            self.end(record, finish)

    def receive(self, sender: str, frame: bytes, now: float) -> None:
        try:
            match message := wire.decode(frame, wire.to_router):
                case wire.Report():
                    self._take_report(sender, message, now)
                case wire.Register():
                    self._register(sender, message, now)
                case wire.Loading():
                    self.membership.loading(sender, message, now)
        except (wire.OtherVersion, wire.Refused) as reason:
            log.warning("refused worker %r: its %s", sender, reason)
            self._send(sender, wire.Refused(f"the router refused this worker: its {reason}"))
        except wire.Garbage:
            self.counters["dropped_messages"] += 1
        self._bury_unreachable(now)

    def tick(self, now: float) -> None:
        """Call every HEARTBEAT_SECONDS."""
        for member in self.membership.stalled(now):
            self._lose(member, "it makes no progress", now)
        self._broadcast()
        self._bury_unreachable(now)
        for record in [each for each in self._records.values() if not each.worker]:
            if now - record.held_since > HOLD_SECONDS:
                self._finish(record, Finish("error", f"no worker has been ready for {HOLD_SECONDS:.0f} seconds"))

    def _register(self, sender: str, message: wire.Register, now: float) -> None:
        if earlier := self.membership.members.get(sender):
            self._lose(earlier, "it started afresh", now)
        self.membership.register(sender, message, now)
        self._broadcast()
        for record in [each for each in self._records.values() if not each.worker]:
            self._place(record, record.held_since)

    def _take_report(self, sender: str, message: wire.Report, now: float) -> None:
        member = self.membership.report(sender, message, now)
        if not member:
            self._send(sender, wire.Rejoin(message.session))
            return
        for burst in message.bursts:
            record = self._records.get(burst.id)
            if record and record.worker is member and burst.attempt == record.request.attempt:
                self._take_burst(record, burst, now)

    def _take_burst(self, record: Record, burst: Burst, now: float) -> None:
        position = record.request.prompt_length + len(record.tokens)
        if burst.start > position and record.worker:  # one was lost
            self._tell(record.worker, wire.Abort(burst.id))
            self._move(record, now)
        if burst.start != position:
            return
        record.is_accepted = True
        record.scores += burst.scores
        record.tokens += burst.tokens
        if burst.tokens:
            record.fruitless_moves = 0
        if burst.tally:
            record.tally.add(burst.tally)
        if burst.finish:
            self._finish(record, burst.finish)
        else:
            record.on_change()

    def _place(self, record: Record, now: float) -> None:
        record.held_since = now
        if workers := self.membership.ready("decode", "null"):
            record.worker = min(workers, key=lambda member: len(member.requests))
            record.worker.requests.add(record.request.id)
            self._tell(record.worker, wire.Submit(record.request))

    def _move(self, record: Record, now: float) -> None:
        """Bootstrap it again from the request."""
        self._unassign(record)
        record.failovers += 1
        record.fruitless_moves += 1
        self.counters["failovers"] += 1
        if record.fruitless_moves > MOST_FRUITLESS_MOVES:
            self._finish(
                record, Finish("error", f"{record.fruitless_moves} workers in a row were lost while serving it")
            )
            return
        request = record.request
        tokens = request.tokens[: request.prompt_length] + [token.id for token in record.tokens]
        record.request = replace(request, tokens=tokens, attempt=request.attempt + 1)
        self._place(record, now)

    def _lose(self, member: Member, why: str, now: float) -> None:
        self.membership.remove(member)
        if member.registration:
            log.warning("lost worker %s with %d requests: %s", member.id, len(member.requests), why)
        for record in sorted((self._records[id] for id in member.requests), key=lambda each: each.request.arrival):
            self._move(record, now)

    def _bury_unreachable(self, now: float) -> None:
        while self._unreachable:
            id = min(self._unreachable)
            self._unreachable.remove(id)
            if member := self.membership.members.get(id):
                self._lose(member, "its socket is closed", now)
                self._broadcast()

    def _broadcast(self) -> None:
        registrations = [member.registration for member in self.membership.ready("prefill")]
        heartbeat = wire.Heartbeat([each.kv_endpoint for each in registrations if each and each.kv_endpoint])
        for member in self.membership.members.values():
            self._tell(member, heartbeat)

    def _tell(self, member: Member, message: wire.Message) -> None:
        if not self._send(member.id, message):
            self._unreachable.add(member.id)

    def _finish(self, record: Record, finish: Finish) -> None:
        self._unassign(record)
        del self._records[record.request.id], self._by_id[record.id]
        record.finish = finish
        record.on_change()

    def _unassign(self, record: Record) -> None:
        if record.worker:
            record.worker.requests.remove(record.request.id)
            record.worker = None
