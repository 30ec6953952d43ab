"""A serving rank: one engine and one loop, with its sockets served between steps and while it waits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from disagg import wire
from disagg.transfer.links import KvLinks
from disagg.workers.admission import Admission, Compile
from disagg.workers.reconciler import Download, Reconciler
from disagg.workers.session import Session
from engine.loop import Loop, OnWait

_POLL_SECONDS = 0.005
_SLEEP_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # the router's heartbeat ends a sleep before this does
_IDLE_VOTE_SECONDS = 1.0  # so that a wedged rank is found without waiting for a request


class Executor(Protocol):
    counters: Counter[str]
    idle_seconds: float

    def keep_alive(self) -> None: ...


class Engine(Protocol):
    @property
    def loop(self) -> Loop: ...

    @property
    def executor(self) -> Executor: ...

    def replace_weights(self, path: Path, digest: str, on_wait: OnWait) -> None: ...


class Sleeper(Protocol):
    def sleep(self, seconds: float) -> bool:
        """Until a message comes or the time is up. True if instead another rank wants to vote."""

    def wake_peers(self) -> None: ...


@dataclass
class Worker:
    registration: wire.Register
    engine: Engine
    session: Session
    links: KvLinks
    progress: Callable[[], int]  # in a group, that of all its ranks
    compile: Compile
    download: Callable[[str], Download]
    read_weights: Callable[[wire.ReadWeights], wire.WeightBytes | None] = lambda request: None

    def __post_init__(self) -> None:
        self._scheduler, self._tracer = self.engine.loop.scheduler, self.engine.loop.tracer
        self._clock = self.session.clock
        self.admission = Admission(self._scheduler, self.compile, self.registration.vocab_size, self._clock)
        self.reconciler = Reconciler(self._scheduler, self.download)
        self._offer: wire.State | None = None
        self._kept_alive = self._exchanged = 0.0

    def run(self, sleeper: Sleeper) -> None:
        while True:
            if not self._turn():
                self._sleep(sleeper)

    def _turn(self) -> bool:
        """Serve the sockets and take one step. False if there is nothing to do until a message comes."""
        self._exchange(between_steps=True)
        loop, offer = self.engine.loop, self.reconciler.offer
        self._offer = offer
        with self._tracer.host("step"):
            busy = loop.step(self._on_wait, offer.serial if offer else 0)
        if offer and loop.agreed:
            loop.settle(self._on_wait)
            self.reconciler.enter(offer, partial(self.engine.replace_weights, on_wait=self._report_waiting))
            return True
        return busy

    def _report_waiting(self) -> None:
        """Tell the router that this rank is alive, while it cannot take messages."""
        self._report(self._clock(), between_steps=False)

    def _on_wait(self) -> None:
        if self.links.has_news or self._clock() - self._exchanged >= _POLL_SECONDS:
            self._exchange(between_steps=False)

    def _sleep(self, sleeper: Sleeper) -> None:
        """Ask for the transfers just planned, then serve the sockets until this rank or another has work to plan."""
        asleep_since = now = self._clock()
        self.links.advance(now, between_steps=True)
        self._report(now, between_steps=True)
        while True:
            polls = self.admission.compiling or self.reconciler.is_preparing or self.reconciler.offer != self._offer
            with self._tracer.waiting("sleep"):
                if sleeper.sleep(_POLL_SECONDS if polls else _SLEEP_SECONDS):
                    return
            self._exchange(between_steps=True)
            has_work = (self._scheduler.seqs and not self._scheduler.paused) or self.reconciler.offer != self._offer
            if has_work or self._exchanged - asleep_since > _IDLE_VOTE_SECONDS:
                sleeper.wake_peers()
                return

    def _exchange(self, between_steps: bool) -> None:
        """Serve every socket without blocking."""
        with self._tracer.host("sockets"):
            now = self._exchanged = self._clock()
            if self._scheduler.has_outputs:  # a client is waiting for these
                self._report(now, between_steps)
            for frame, _ in self.session.router.receive():
                if message := wire.read(frame, wire.to_worker, self.links.counters):
                    self._obey(message, now)
            if self.session.is_over and between_steps:  # so a rank whose device is wedged never comes back
                self._register()
            self.reconciler.advance(now, between_steps)
            self.admission.advance()
            self.links.receive(now)
            self.links.advance(now, between_steps)
            self._report(now, between_steps)
            if now - self._kept_alive >= wire.HEARTBEAT_SECONDS:
                self._kept_alive = now
                self.engine.executor.keep_alive()

    def _obey(self, message: wire.ToWorker, now: float) -> None:
        if isinstance(message, wire.Command) and not self.session.accepts(message):
            return
        match message:
            case wire.Submit(request):
                self.admission.submit(request)
            case wire.Abort(id):
                self.admission.abort(id)
            case wire.Heartbeat():
                self.links.follow(message, now)
                self.reconciler.hear(message.state)
            case wire.Rejoin(session):
                self.session.is_over |= session == self.session.number
            case wire.WeightBytes():
                self.reconciler.receive(message)
            case wire.ReadWeights() if chunk := self.read_weights(message):
                self.session.router.send(chunk)

    def _register(self) -> None:
        """Start afresh: the router has moved whatever we had."""
        self.admission.abort_all()
        self.session.begin(replace(self.registration, stats=self._stats(), applied=self.reconciler.applied))

    def _report(self, now: float, between_steps: bool) -> None:
        outputs, stats, applied = self.admission.take_outputs(), self._stats(), self.reconciler.applied
        if outputs or self.session.is_due(stats, applied, now):
            observations = self.admission.observations + self.links.observations
            del self.admission.observations[:], self.links.observations[:]
            progress = None if between_steps else self.progress()
            self.session.report(wire.Report(self.session.number, stats, progress, outputs, applied, observations), now)

    def _stats(self) -> wire.Stats:
        scheduler, executor = self._scheduler, self.engine.executor
        counters: dict[str, float] = {**scheduler.counters, **executor.counters, **self.links.counters}
        counters |= self.engine.loop.counters
        counters["device_idle_seconds"] = executor.idle_seconds
        pages, *rolling = [(pool.in_use, pool.cached, pool.total) for pool in scheduler.cache.pools]
        return wire.Stats(len(scheduler.running), len(scheduler.waiting), *pages, counters, *chain(*rolling))
