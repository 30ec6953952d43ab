"""A serving rank: one engine and one loop, with its sockets served between steps and while it waits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from disagg import wire
from disagg.transfer.links import KvLinks
from disagg.workers.admission import Admission
from disagg.workers.reconciler import Reconciler

if TYPE_CHECKING:
    from disagg.sockets.transport import Dialer
    from disagg.workers.idle import IdleSleeper
    from engine.assemble import Engine

_POLL_SECONDS = 0.005
_SLEEP_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # the router's heartbeat ends a sleep before this does
_IDLE_VOTE_SECONDS = 1.0  # so that a wedged rank is found without waiting for a request


@dataclass
class Worker:
    registration: wire.Register
    engine: "Engine"
    admission: Admission
    reconciler: Reconciler
    router: "Dialer"
    links: KvLinks
    read_weights: Callable[[wire.ReadWeights], wire.WeightBytes | None]
    progress: Callable[[], int]  # in a group, that of all its ranks
    clock: Callable[[], float]
    on_report: Callable[[int | None], None] = lambda progress: None

    def __post_init__(self) -> None:
        self._scheduler = self.engine.scheduler
        self._session = self._commands = self._reports = 0
        self._must_register = True
        self._offer: wire.State | None = None
        self._reported = (0.0, wire.Stats(), wire.AppliedState())
        self._kept_alive = self._exchanged = 0.0

    def run(self, sleeper: "IdleSleeper") -> None:
        sleeper.counters = self.links.counters
        while True:
            if not self.turn():
                self._sleep(sleeper)

    def turn(self) -> bool:
        """Serve the sockets and take one step. False if there is nothing to do until a message comes."""
        self._exchange(between_steps=True)
        loop, offer = self.engine.loop, self.reconciler.offer
        self._offer = offer
        busy = loop.step(self._on_wait, offer.serial if offer else 0)
        if offer and loop.agreed:
            loop.settle(self._on_wait)
            self.reconciler.enter(offer, partial(self.engine.replace_weights, on_wait=self.report_waiting))
            return True
        return busy

    def report_waiting(self) -> None:
        """Tell the router that this rank is alive, while it cannot take messages."""
        self._report(self.clock(), between_steps=False)

    def _on_wait(self) -> None:
        if self.links.has_news or self.clock() - self._exchanged >= _POLL_SECONDS:
            self._exchange(between_steps=False)

    def _sleep(self, sleeper: "IdleSleeper") -> None:
        """Ask for the transfers just planned, then serve the sockets until this rank or another has work to plan."""
        asleep_since = now = self.clock()
        self.links.advance(now, between_steps=True)
        self._report(now, between_steps=True)
        while True:
            polls = self.admission.compiling or self.reconciler.is_preparing or self.reconciler.offer != self._offer
            if sleeper.sleep([self.router.socket, *self.links.sockets()], _POLL_SECONDS if polls else _SLEEP_SECONDS):
                return
            self._exchange(between_steps=True)
            has_work = (self._scheduler.seqs and not self._scheduler.paused) or self.reconciler.offer != self._offer
            if has_work or self._exchanged - asleep_since > _IDLE_VOTE_SECONDS:
                sleeper.wake_peers()
                return

    def _exchange(self, between_steps: bool) -> None:
        """Serve every socket without blocking."""
        now = self._exchanged = self.clock()
        if self._scheduler.has_outputs:  # a client is waiting for these
            self._report(now, between_steps)
        for frame, _ in self.router.receive():
            try:
                self._obey(wire.decode(frame, wire.to_worker), now)
            except wire.Garbage:
                self.links.counters["dropped_messages"] += 1
        if self._must_register and between_steps:  # so a rank whose device is wedged never comes back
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
        if isinstance(message, wire.Command):
            if message.session != self._session or self._must_register:
                return
            self._commands += 1
            if message.number != self._commands:  # it is an old one, or rests on one that was lost
                self._must_register = True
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
                self._must_register |= session == self._session
            case wire.WeightBytes():
                self.reconciler.receive(message)
            case wire.ReadWeights() if chunk := self.read_weights(message):
                self.router.send(chunk)

    def _register(self) -> None:
        """Start afresh: the router has moved whatever we had."""
        self.admission.abort_all()
        self._session, self._commands, self._reports = self._session + 1, 0, 0
        self._must_register = False
        self.router.send(
            replace(self.registration, session=self._session, stats=self._stats(), applied=self.reconciler.applied)
        )

    def _report(self, now: float, between_steps: bool) -> None:
        outputs, stats, applied = self.admission.take_outputs(), self._stats(), self.reconciler.applied
        last_time, last_stats, last_applied = self._reported
        if not outputs and (stats, applied) == (last_stats, last_applied) and now - last_time < wire.HEARTBEAT_SECONDS:
            return
        self._reported = now, stats, applied
        observations = self.admission.observations + self.links.observations
        del self.admission.observations[:], self.links.observations[:]
        progress = None if between_steps else self.progress()
        self.on_report(progress)
        self._reports += 1  # so the router notices one that does not fit the queue
        self.router.send(wire.Report(self._session, stats, progress, outputs, applied, observations, self._reports))

    def _stats(self) -> wire.Stats:
        scheduler, executor, pool = self._scheduler, self.engine.executor, self._scheduler.cache.pool
        counters: dict[str, float] = {**scheduler.counters, **executor.counters, **self.links.counters}
        counters |= self.engine.loop.counters
        counters["device_idle_seconds"] = executor.idle_seconds
        return wire.Stats(
            len(scheduler.running), len(scheduler.waiting), pool.in_use, pool.cached, pool.total, counters
        )
