"""A serving rank: one engine and one loop, with its sockets served between steps and while it waits."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from disagg import wire
from disagg.admission import Admission
from disagg.clock import WatchClock
from disagg.doorbell import Sleeper
from disagg.links import KvLinks
from disagg.transport import Dialer
from engine.model.files import tokenizer_digest

if TYPE_CHECKING:
    from engine.assemble import Engine

_POLL_SECONDS = 0.005
_SLEEP_SECONDS = 1.5 * wire.HEARTBEAT_SECONDS  # the router's heartbeat ends a sleep before this does
_IDLE_VOTE_SECONDS = 1.0  # so that a wedged rank is found without waiting for a request


class Worker:
    def __init__(
        self,
        seat: wire.Seat,
        engine: "Engine",
        admission: Admission,
        router: Dialer,
        links: KvLinks,
        sleeper: Sleeper,
    ) -> None:
        self._seat, self._engine, self._admission, self._router, self._links = seat, engine, admission, router, links
        self._sleeper = sleeper
        self._scheduler = engine.scheduler
        self._clock = WatchClock()
        self._session = 0
        self._reported = (0.0, wire.Stats())
        self._kept_alive = self._exchanged = 0.0
        self.progress: Callable[[], int] = engine.progress  # in a team, that of all its ranks

    def run(self) -> None:
        self._register()
        loop = self._engine.loop
        while True:
            self._exchange(between_steps=True)
            if not loop.step(self._meanwhile):
                self._sleep()

    def report_waiting(self) -> None:
        """Tell the router that this rank is alive, while it waits for another."""
        self._report(self._clock(), between_steps=False)

    def _meanwhile(self) -> None:
        if self._clock() - self._exchanged >= _POLL_SECONDS:
            self._exchange(between_steps=False)

    def _sleep(self) -> None:
        """Ask for the fills just planned, then serve the sockets until this rank or another has work to plan."""
        asleep_since = now = self._clock()
        self._links.advance(now, between_steps=True)
        self._report(now, between_steps=True)
        while True:
            seconds = _POLL_SECONDS if self._admission.compiling else _SLEEP_SECONDS
            if self._sleeper.sleep([self._router.socket, *self._links.sockets()], seconds):
                return
            self._exchange(between_steps=True)
            if self._scheduler.jobs or self._exchanged - asleep_since > _IDLE_VOTE_SECONDS:
                self._sleeper.ring()
                return

    def _exchange(self, between_steps: bool) -> None:
        """Serve every socket without blocking."""
        now = self._exchanged = self._clock()
        if self._scheduler.has_bursts:  # a client is waiting for these
            self._report(now, between_steps)
        for frame, _ in self._router.receive():
            try:
                self._obey(wire.decode(frame, wire.to_worker), now)
            except wire.Garbage:
                self._links.counters["dropped_messages"] += 1
        self._admission.advance()
        self._links.receive(now)
        self._links.advance(now, between_steps)
        self._report(now, between_steps)
        if now - self._kept_alive >= wire.HEARTBEAT_SECONDS:
            self._kept_alive = now
            self._engine.executor.keep_alive()

    def _obey(self, message: wire.ToWorker, now: float) -> None:
        match message:
            case wire.Submit(request):
                self._admission.submit(request)
            case wire.Abort(id):
                self._admission.abort(id)
            case wire.Heartbeat():
                self._links.follow(message, now)
            case wire.Rejoin(session) if session == self._session:
                self._register()

    def _register(self) -> None:
        """Start afresh: the router has moved whatever we had."""
        engine, device = self._engine, self._engine.device
        self._admission.abort_all()
        self._session += 1
        dtype = str(device.dtype).removeprefix("torch.")
        self._router.send(
            wire.Register(
                session=self._session,
                seat=self._seat,
                profile=wire.Profile(engine.identity, dtype, engine.limits.page_size, device.name),
                tokenizer=tokenizer_digest(engine.folder),
                vocab_size=engine.config.vocab_size,
                context_length=engine.limits.context_length,
                stats=self._stats(),
                kv_endpoint=self._links.endpoint,
            )
        )

    def _report(self, now: float, between_steps: bool) -> None:
        bursts = self._admission.take_bursts()
        stats, (last_time, last_stats) = self._stats(), self._reported
        if not bursts and stats == last_stats and now - last_time < wire.HEARTBEAT_SECONDS:
            return
        self._reported = now, stats
        progress = None if between_steps else self.progress()
        if not self._router.send(wire.Report(self._session, stats, progress, bursts)) and bursts:
            self._register()  # tokens were lost, perhaps a request's last

    def _stats(self) -> wire.Stats:
        scheduler, executor, pool = self._scheduler, self._engine.executor, self._scheduler.cache.pool
        counters: dict[str, float] = {**scheduler.counters, **executor.counters, **self._links.counters}
        counters |= self._engine.loop.counters
        counters["device_idle_seconds"] = executor.idle_seconds
        return wire.Stats(
            len(scheduler.running), len(scheduler.waiting), pool.in_use, pool.cached, pool.total, counters
        )
