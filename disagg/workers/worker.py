"""A serving rank: one engine and one loop, with its sockets served between steps and while it waits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Protocol

from msgspec.structs import replace

from disagg import wire
from disagg.tiers.tiers import KvTiers
from disagg.transfer.links import KvLinks
from disagg.workers.adapters import AdapterShelf
from disagg.workers.admission import Admission, Compile
from disagg.workers.reconciler import Memory, Reconciler, StartDownload
from disagg.workers.routers import Routers
from disagg.workers.session import Session
from disagg.workers.tenancy import Tenancy
from engine.loop import Loop
from engine.machine.memory import MemoryTag
from engine.request import Finish, RequestOutput

_POLL_SECONDS = 0.005
_SLEEP_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # a router's heartbeat ends a sleep before this does
_IDLE_VOTE_SECONDS = 1.0  # so that a wedged rank is found without waiting for a request
_TOO_NEW = Finish("error", "the request uses something that this worker's release lacks; upgrade workers first")


class Executor(Protocol):
    released: set[MemoryTag]
    counters: Counter[str]
    idle_seconds: float

    def keep_alive(self) -> None: ...


class Engine(Memory, Protocol):
    @property
    def loop(self) -> Loop: ...

    @property
    def executor(self) -> Executor: ...


class Sleeper(Protocol):
    def sleep(self, seconds: float) -> bool:
        """Until a message comes or the time is up. True if instead another rank wants to vote."""

    def wake_peers(self) -> None: ...


@dataclass
class Worker:
    registration: wire.Register
    engine: Engine
    routers: Routers
    links: KvLinks
    progress: Callable[[], int]  # in a group, that of all its ranks
    compile: Compile
    download: StartDownload
    adapters: AdapterShelf
    read_weights: Callable[[wire.ReadWeights], wire.WeightBytes | None] = lambda request: None
    tiers: KvTiers = field(default_factory=KvTiers)
    has_experts: bool = True

    def __post_init__(self) -> None:
        self._scheduler, self._tracer = self.engine.loop.scheduler, self.engine.loop.tracer
        self._clock, self._sessions = self.routers.clock, self.routers.sessions
        self.tenancy = Tenancy(self._scheduler, self._sessions)
        vocab_size = self.registration.vocab_size
        self.admission = Admission(self._scheduler, self.compile, vocab_size, self._clock, self.has_experts)
        self.reconciler = Reconciler(self._scheduler, self.download)
        self._offer: wire.State | None = None
        self._kept_alive = self._exchanged = 0.0
        self._vouched_at = -inf

    def run(self, sleeper: Sleeper) -> None:
        while True:
            if not self._turn():
                self._sleep(sleeper)

    def _next_state(self) -> wire.State | None:
        """The one that this rank is ready to enter."""
        offer = self.reconciler.offer
        return offer if offer and self.adapters.has_those_of(offer) else None

    def _turn(self) -> bool:
        """Serve the sockets and take one step. False if there is nothing to do until a message comes."""
        self._exchange(between_steps=True)
        loop, offer = self.engine.loop, self._next_state()
        self._offer = offer
        with self._tracer.host("step"):
            busy = loop.step(self._on_wait, offer.serial if offer else 0)
        if offer and loop.agreed:
            loop.settle(self._on_wait)
            if self._scheduler.has_outputs:  # they are reported with the state that computed them
                self._report_waiting()
            self.reconciler.enter(offer, self.engine, self.links, self._report_waiting)
            info = self.registration.info
            self.links.set_role(offer.roles.get(info.worker, info.role), self._clock())
            return True
        return busy

    def _report_waiting(self) -> None:
        """Tell the routers that this rank is alive, while it cannot take messages."""
        self._report(self._clock(), between_steps=False)

    def _on_wait(self) -> None:
        if self.links.has_news or self.tiers.has_news or self._clock() - self._exchanged >= _POLL_SECONDS:
            self._exchange(between_steps=False)

    def _sleep(self, sleeper: Sleeper) -> None:
        """Ask for the transfers just planned, then serve the sockets until this rank or another has work to plan."""
        asleep_since = now = self._clock()
        self.links.advance(now, between_steps=True)
        self.tiers.advance(now, between_steps=True)
        self._report(now, between_steps=True)
        while True:
            is_preparing = self.admission.compiling or self.reconciler.is_preparing or self.adapters.is_preparing
            polls = is_preparing or self._next_state() != self._offer
            with self._tracer.waiting("sleep"):
                if sleeper.sleep(_POLL_SECONDS if polls or self.tiers.is_busy else _SLEEP_SECONDS):
                    return
            self._exchange(between_steps=True)
            has_work = (self._scheduler.seqs and not self._scheduler.paused) or self._next_state() != self._offer
            if has_work or self._exchanged - asleep_since > _IDLE_VOTE_SECONDS:
                sleeper.wake_peers()
                return

    def _exchange(self, between_steps: bool) -> None:
        """Serve every socket without blocking."""
        with self._tracer.host("sockets"):
            now = self._exchanged = self._clock()
            if self._scheduler.has_outputs:  # a client is waiting for these
                self._report(now, between_steps)
            for session, message in self.routers.receive(now, self.links.counters):
                self._obey(session, message, now)
            for session in self.routers.review(now):
                self._evict(session)
            for session in self._sessions if between_steps else ():  # so a rank whose device is wedged never comes back
                if session.is_over and not session.is_resting:
                    self._register(session)
            for id in self.tenancy.turn_out():
                self.admission.abort(id)
            self.reconciler.advance(now, between_steps)
            self.admission.advance()
            self.links.receive(now)
            lost = self.adapters.advance(self.reconciler.wanted, self._scheduler.adapters.wanted, now)
            for adapter, why in lost.items():
                self.admission.fail_adapter(adapter, why)
            self.links.advance(now, between_steps)
            self.tiers.advance(now, between_steps)
            self._report(now, between_steps)
            if now - self._kept_alive >= wire.HEARTBEAT_SECONDS:
                self._kept_alive = now
                self.engine.executor.keep_alive()

    def _obey(self, session: Session, message: wire.ToWorker | wire.Unknown, now: float) -> None:
        match message:
            case wire.Submit(request):
                self.tenancy.add(session, message)
                self.admission.submit(request)
            case wire.Abort(id):
                self.tenancy.remove(id)
                self.admission.abort(id)
            case wire.Heartbeat():
                self.links.follow(self.routers.prefill_backlogs(now, message), now)
                self.reconciler.hear(message.state)
            case wire.Claim(ticket):
                self.tenancy.claim(session, ticket)
            case wire.Relay(cancel):
                for each in self._sessions:
                    each.cancels.append(cancel)
            case wire.Unknown(head) if head:
                session.outputs.append(RequestOutput(head.id, head.attempt, len(head.tokens), finish=_TOO_NEW))
            case wire.WeightBytes():
                self.reconciler.receive(message)
                self.adapters.receive(message)
            case wire.ReadWeights() if chunk := self.read_weights(message):
                session.dialer.send(chunk)

    def _evict(self, session: Session) -> None:
        for id in self.tenancy.evict(session):
            self.admission.abort(id)

    def _register(self, session: Session) -> None:
        """Start afresh with one router, which has moved whatever we had of it."""
        self._evict(session)
        stats, applied, others = self._stats(), self._applied_for(0), self.tenancy.others(session)
        hello = replace(self.registration, stats=stats, applied=applied, others=others, cached=self.tenancy.cached())
        self.routers.begin(session, hello)

    def _report(self, now: float, between_steps: bool) -> None:
        self.tenancy.hand_out(self.admission.take_outputs(), self.admission.queued)
        self.admission.queued.clear()
        stats, observations = self._stats(), self.links.observations
        for session in self._sessions:
            applied = self._applied_for(session.heartbeat.state.serial if session.heartbeat else 0)
            if session.is_due(stats, applied, others := self.tenancy.others(session), now):
                report = wire.Report(session.number, stats, self._progress(between_steps), [], applied, others=others)
                if session.heartbeat:  # each goes to one router, so that their histograms add up
                    report.observations, observations[:] = observations[:], []
                session.report(report, now)
        if now - self._vouched_at >= wire.HEARTBEAT_SECONDS:
            self._vouched_at = now
            self.routers.on_report(self._progress(between_steps))

    def _applied_for(self, told: int) -> wire.AppliedState:
        applied, verdict = self.reconciler.applied_for(told), self.adapters.verdict
        return replace(applied, prepared=verdict) if verdict and not applied.prepared else applied

    def _progress(self, between_steps: bool) -> int | None:
        return None if between_steps else self.progress()

    def _stats(self) -> wire.Stats:
        scheduler, executor = self._scheduler, self.engine.executor
        counters: dict[str, float] = {**scheduler.counters, **executor.counters, **self.links.counters}
        counters |= {**self.engine.loop.counters, **self.tiers.counters}
        counters["device_idle_seconds"] = executor.idle_seconds
        pages, *rolling = [(pool.in_use, pool.cached, pool.total) for pool in scheduler.cache.pools]
        stats = wire.Stats(len(scheduler.running), len(scheduler.waiting), *pages, counters, *chain(*rolling))
        stats.backlog = self.links.backlog
        return stats
