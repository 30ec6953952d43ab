"""The router's decisions: admit requests, keep their record, move them off a lost worker, and run control calls.

No I/O and no clock: messages come in through methods and go out through `send`.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from disagg import wire
from disagg.routing.cancels import Cancels, OnDone
from disagg.routing.control import Call, Control
from disagg.routing.desired import StateStore
from disagg.routing.mask_budget import MaskBudget
from disagg.routing.membership import Member, Membership
from disagg.routing.placement import Placement
from disagg.routing.priority import place_of
from disagg.routing.record import CRASHES_BEFORE_FAILURE, OnChange, Record, Submission
from engine.errors import RequestError
from engine.machine.memory import MemoryTag
from engine.request import Finish, Request, RequestOutput, SamplingParams, check_request
from engine.settings import AdmissionSettings

log = logging.getLogger(__name__)

HOLD_SECONDS = 60.0  # how long requests wait for a worker when all have been lost
ABORTED = Finish("abort", "the request was aborted")


class Overloaded(Exception):
    """Too many requests are open."""


class Unavailable(Exception):
    """No worker can serve a request now."""


class Fleet:
    def __init__(
        self,
        settings: AdmissionSettings,
        membership: Membership,
        send: Callable[[str, wire.Message | wire.Refused], bool],
        store: StateStore,
        stamp: Callable[[], int],
        observe: Callable[[str, float], object] = lambda histogram, seconds: None,
        name: str = "",
    ) -> None:
        """`send` gives False if the worker's socket is closed. `store` and `stamp` are for `Control`.

        No other router has, or had, this `name`.
        """
        self.membership, self.name = membership, name or secrets.token_hex(4)
        self.control = Control(self.membership, self, store, stamp)
        self.counters = self.membership.counters
        self.records: dict[str, Record] = {}  # by the id on the wire, which is never reused; oldest first
        self.is_admitting = True
        self.is_abandoned = False  # its memory is released, and the trainer has been silent for too long
        self.adapters_in_use: Counter[str] = Counter()  # by so many open requests, which keep them through an unload
        self.awaited_adapters: set[str] = set()  # the names that the launch has yet to load
        self._masks = MaskBudget(settings.max_mask_bytes, settings.max_total_mask_bytes)
        self._placement = Placement(self.membership, self._tell)
        self._cancels = Cancels(self.name, self.membership, self._tell)
        self._settings, self._send, self._observe = settings, send, observe
        self._by_id: dict[str, Record] = {}
        self._arrivals = self._arrivals_before_pause = 0
        self._unreachable: set[str] = set()
        self._heartbeat = wire.Heartbeat([], self.control.state, self.name)
        self._last_able_to_serve = self._last_had_ranks = 0.0
        self._last_refused = ""

    @property
    def has_workers(self) -> bool:
        return bool(self.membership.ready("decode", "null"))

    @property
    def ready(self) -> bool:
        """A new request would be served."""
        return self.is_admitting and self.has_workers and not (self.paused or self.released or self.awaited_adapters)

    @property
    def paused(self) -> bool:
        return self.control.state.paused

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        return self.control.state.released

    @property
    def weight_version(self) -> str:
        return self.control.state.weights.version

    @property
    def context_length(self) -> int | None:
        return self.membership.context_length if self.membership.identity else None

    @property
    def open_requests(self) -> int:
        return len(self.records)

    # Requests

    def check(self, prompt: list[int], params: SamplingParams, resumed: Sequence[int] = ()) -> int:
        """Gives the context length. Raises RequestError or Unavailable."""
        context_length, vocab_size = self.membership.context_length, self.membership.vocab_size
        if not self.is_admitting:
            raise Unavailable("the server is shutting down")
        if self.is_abandoned and self.released:
            raise Unavailable("a trainer has released the memory and gone silent; call /resume_memory_occupation")
        if not (context_length and vocab_size and (self.control.holds_requests or self.has_workers)):
            raise Unavailable("no worker is ready")
        check_request(prompt, params, vocab_size, context_length)
        if resumed and not 0 <= min(resumed) <= max(resumed) < vocab_size:
            raise RequestError("resume_ids", f"has a token id outside the vocabulary (0 to {vocab_size - 1})")
        return context_length

    def submit(self, submission: Submission, on_change: OnChange = lambda record: None) -> Record:
        """Raises what `check` does, or Overloaded."""
        id, prompt, params, cache_salt, resumed, trace, aliases, priority = submission
        room = self.check(prompt, params, resumed) - len(prompt)
        if id in self._by_id:
            raise RequestError("rid", "is already in use by a running request")
        if len(self.records) >= self._settings.max_queued_requests:
            raise Overloaded(f"{self._settings.max_queued_requests} requests are open")
        self.membership.context_is_fixed = True
        most = room if params.max_new_tokens is None else min(params.max_new_tokens, room)
        params, number = replace(params, max_new_tokens=most), self._arrivals
        self._arrivals += 1
        tokens = [*prompt, *resumed] if resumed else prompt  # a prompt's samples share one list
        name = f"{id}#{number}.{self.name}{trace and '@'}{trace}"
        place = place_of(number, priority, self._settings.priority_head_start)
        request = Request(name, tokens, len(prompt), params, place, cache_salt=cache_salt)
        record = self.records[request.id] = self._by_id[id] = Record(id, request, aliases, on_change, number)
        if params.adapter:
            self.adapters_in_use[params.adapter] += 1
        if resumed and resumed[-1] in params.stop_token_ids:
            self._finish(record, Finish("stop"))
        elif resumed and len(resumed) >= most:
            self._finish(record, Finish("length"))
        else:
            self._placement.hold(record)
        self._settle()
        return record

    @contextmanager
    def keeping(self, adapters: Iterable[str]) -> Iterator[None]:
        """For requests that are yet to be submitted."""
        self.adapters_in_use.update(kept := Counter(filter(None, adapters)))
        try:
            yield
        finally:
            self.adapters_in_use -= kept

    def end(self, record: Record, finish: Finish) -> None:
        """End a request from this side. Harmless if it has ended."""
        if not record.finish:
            self._finish(record, finish, abort=True)

    def close(self, record: Record) -> None:
        """Its reader has let it go."""
        self.end(record, ABORTED)
        self._masks.release(record)

    def abort(self, id: str, on_done: OnDone = lambda: None) -> None:
        self.abort_everywhere("id", on_done, id)

    def abort_everywhere(self, scope: wire.CancelScope, on_done: OnDone = lambda: None, id: str = "") -> None:
        """Here at once. `on_done` is called when a rank has passed it to the other routers."""
        self._cancel(scope, id)
        self._cancels.send(scope, id, on_done)
        self._settle()

    def end_all(self, finish: Finish) -> None:
        for record in list(self.records.values()):
            self.end(record, finish)

    def abort_running(self) -> None:
        """Those that arrived during a pause or a release go on waiting."""
        for record in [each for each in self.records.values() if each.number < self._arrivals_before_pause]:
            self.end(record, ABORTED)

    def _cancel(self, scope: wire.CancelScope, id: str) -> None:
        if scope == "running":
            self.abort_running()
            return
        for record in [each for each in self.records.values() if scope == "all" or id == each.id or id in each.aliases]:
            self.end(record, ABORTED)

    def retract_all(self) -> None:
        for record in [each for each in self.records.values() if each.worker]:
            record.stats.retractions += 1
            self.counters["rebootstraps"] += 1
            self._placement.take_back(record)

    def caches_emptied(self) -> None:
        self._placement.forget_pages()

    # Workers

    def call(self, call: Call) -> None:
        self.control.calls.append(call)
        self._settle()

    def wake(self) -> None:
        """The store has news."""
        self._settle()

    def move_off(self, worker: str) -> None:
        for member in self.membership.ranks_of(worker):
            self._move_away(member, crashed=False)

    def receive(self, sender: str, frame: bytes, now: float) -> wire.ReadWeights | wire.WeightBytes | None:
        """Gives back a member's message about a weights file, since that needs the disk."""
        try:
            match message := wire.decode(frame, wire.to_router):
                case wire.Report():
                    self._take_report(sender, message, now)
                case wire.Register():
                    self._register(sender, message, now)
                case wire.Loading():
                    self.membership.loading(sender, message, now)
                case wire.Leaving() if member := self.membership.members.get(sender):
                    self._take_out(member.info.worker)
                    self.control.forget(member.info.worker)
                case wire.ReadWeights() | wire.WeightBytes() if sender in self.membership.members:
                    return message
        except wire.Refused as reason:
            self._refuse(sender, reason)
        except wire.Garbage as reason:
            self.counters["dropped_messages"] += 1
            if isinstance(reason, wire.OtherVersion):
                self._refuse(sender, reason)
        self._settle()
        return None

    def tick(self, now: float) -> None:
        """Call every HEARTBEAT_SECONDS."""
        for member in self.membership.stalled(now):
            if member.id in self.membership.members:  # it may have gone with another rank of its group
                self._lose(member, "it makes no progress")
        if self.membership.ready():
            self._last_had_ranks = now
        self.control.committer.expects_workers = now - self._last_had_ranks <= HOLD_SECONDS
        self._broadcast()
        self._settle()
        if self.has_workers or self.control.holds_requests:
            self._last_able_to_serve = now
        elif now - self._last_able_to_serve > HOLD_SECONDS:
            self.end_all(Finish("error", f"no worker has been ready for {HOLD_SECONDS:.0f} seconds"))

    def _settle(self) -> None:
        """Do all that the latest event has made possible."""
        while True:
            while self._unreachable:  # first, or requests would go to the dead and be blamed for one death twice
                self._bury(min(self._unreachable))
            self.control.advance()
            told = self._heartbeat.prefill_endpoints, self._heartbeat.state
            if told != (self.membership.kv_endpoints(), self.control.state):
                self._broadcast()
            if not (self.paused or self.released):
                self._arrivals_before_pause = self._arrivals
            if not self.control.holds_requests:
                self._placement.dispatch()
            if not self._unreachable:
                return

    def _take_out(self, worker: str) -> None:
        log.info("draining worker %s", worker)
        self.membership.drain(worker)
        self.move_off(worker)

    def _bury(self, id: str) -> None:
        if member := self.membership.members.get(id):
            self._lose(member, "its socket is closed")
            for rank in (others := self.membership.ranks_of(member.info.worker)):
                self._tell(rank, self._heartbeat)  # ranks die together, and only a send finds a closed socket
            if not others and member.info.worker not in self.control.state.drained:
                self.membership.draining.discard(member.info.worker)  # its connection may mend
        self._unreachable.remove(id)

    def _refuse(self, sender: str, reason: Exception) -> None:
        if sender != self._last_refused:  # a flood of garbage is one line
            log.warning("refused worker %r: its %s", sender, reason)
        self._last_refused = sender
        kind = wire.Mismatch if isinstance(reason, wire.Mismatch) else wire.Refused
        self._send(sender, kind(f"the router refused this worker: its {reason}"))

    def _register(self, sender: str, message: wire.Register, now: float) -> None:
        if earlier := self.membership.members.get(sender):
            self._lose(earlier, "it started afresh")
        self.control.vet(message)
        identity, (cached, message.cached) = self.membership.identity, (message.cached, [])
        member = self.membership.register(sender, message, self.control.state.weights, now)
        if identity and self.membership.identity != identity:
            for record in [each for each in self.records.values() if each.position > each.request.prompt_length]:
                self.end(record, Finish("error", "the workers were replaced by ones that give other replies"))
        self._hear_of_others(member, [cached])
        self.control.welcome(member)
        self._tell(member, self._heartbeat)

    def _take_report(self, sender: str, message: wire.Report, now: float) -> None:
        member = self.membership.report(sender, message, now)
        if member and message.number > member.reports + 1:
            self._lose(member, "some of its reports were lost")
            member = None
        if not member:
            self._send(sender, wire.Rejoin(message.session))
            return
        member.reports = message.number
        self.control.notice(member)
        for name, value in message.observations:
            self._observe(name, value)
        for id, seconds in message.queued:
            self._observe("queue_seconds", seconds)
            if record := self.records.get(id):
                record.queue_seconds = seconds
        for output in message.outputs:
            record = self.records.get(output.id)
            if record and record.worker is member and output.attempt == record.request.attempt:
                self._take_output(record, output, message.applied.weights.version)
        for id, attempt in message.returned:
            if (record := self.records.get(id)) and record.worker is member and attempt == record.request.attempt:
                self._placement.take_back(record)
        if message.others or self._placement.is_claimed(member):
            self._hear_of_others(member, message.cached)
        for cancel in message.cancels:
            if self._cancels.is_news(cancel):
                self._cancel(cancel.scope, cancel.id)

    def _hear_of_others(self, member: Member, cached: list[list[bytes]]) -> None:
        if member.others:
            self._arrivals = max(self._arrivals, member.others.arrivals)
        self._placement.notice(member, cached)

    def _take_output(self, record: Record, output: RequestOutput, version: str) -> None:
        if output.start > record.position:  # one was lost
            self._move(record)
        elif output.start == record.position:
            for token in output.tokens:
                if not 0 <= token.id < self.membership.vocab_size:
                    self.end(record, Finish("error", f"its worker gave the token {token.id}, outside the vocabulary"))
                    return
            has_masks = record.request.params.mask or output.experts
            kept = self._masks.spend(record, output) if has_masks else output
            record.append(kept, version)
            if kept.finish:
                self._finish(record, kept.finish, abort=kept is not output)
            else:
                record.on_change(record)
            for largest, finish in self._masks.evictions() if has_masks else ():
                self.end(largest, finish)

    def _lose(self, member: Member, why: str) -> None:
        self.membership.remove(member)
        self._cancels.forget(member)
        if member.registration and member.info.worker not in self.membership.draining:
            log.warning("lost worker %s with %d requests: %s", member.id, len(self._placement.on(member)), why)
        self._move_away(member, crashed=True)
        if member.registration and member.info.voters > 1:  # the others could enter no new state without it
            for rank in [each for each in self.membership.ranks_of(member.info.worker) if each.registration][:1]:
                self._lose(rank, "another of its ranks was lost")

    def _move_away(self, member: Member, crashed: bool) -> None:
        for record in self._placement.on(member):
            if crashed:
                record.blame(member)
            if record.crashes < CRASHES_BEFORE_FAILURE:
                self._move(record)
            else:
                why = f"{record.crashes} workers in a row were lost while serving it, the last two with nothing else"
                self._finish(record, Finish("error", why))
        self._placement.forget(member)

    def _move(self, record: Record) -> None:
        record.failovers += 1
        self.counters["failovers"] += 1
        self._placement.take_back(record)

    def _broadcast(self) -> None:
        endpoints, backlogs = self.membership.kv_endpoints(), self.membership.kv_backlogs()
        self._heartbeat = wire.Heartbeat(endpoints, self.control.state, self.name, prefill_backlogs=backlogs)
        for member in self.membership.members.values():
            self._tell(member, self._heartbeat)

    def _tell(self, member: Member, command: wire.Command) -> None:
        if self.membership.members.get(member.id) is member:
            member.commands += 1
            session = member.registration.session if member.registration else 0
            if not self._send(member.id, replace(command, session=session, number=member.commands)):
                self._unreachable.add(member.id)

    def _finish(self, record: Record, finish: Finish, abort: bool = False) -> None:
        log.debug("request %r: %s after %d tokens", record.request.id, finish.reason, len(record.tokens))
        self._placement.remove(record, abort)
        del self.records[record.request.id], self._by_id[record.id]
        if adapter := record.request.params.adapter:
            self.adapters_in_use -= Counter([adapter])
        record.finish = finish
        record.on_change(record)
