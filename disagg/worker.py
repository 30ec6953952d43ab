"""The worker process: one engine and one loop, with its sockets served between steps and while it waits."""

import contextlib
import gc
import os
import secrets
import signal
from typing import TYPE_CHECKING, Any

import zmq

from disagg import wire
from disagg.clock import WatchClock
from disagg.links import DecodeLinks, KvLinks, PrefillLinks, kv_endpoint
from disagg.supplier import Supplier
from disagg.transport import Dialer, Listener
from engine.errors import LaunchError
from engine.request import Burst
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.assemble import Engine


def run_worker(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. Raises LaunchError."""
    if not settings.router:
        raise LaunchError("a worker needs --router, the router's worker endpoint")
    role, pid = settings.disaggregation_mode, os.getpid()
    name = f"{role}-{secrets.token_hex(3)}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        context: zmq.Context[Any] = zmq.Context()
        cleanup.callback(context.destroy)
        router = Dialer(context, settings.router, name)
        router.send(wire.Loading(role, pid, 0.0))
        from engine.assemble import assemble  # torch takes seconds to import, so say hello first

        engine = assemble(settings, lambda fraction: router.send(wire.Loading(role, pid, fraction)))
        cleanup.callback(engine.device.close)
        links = KvLinks()
        if role == "decode":
            links = DecodeLinks(context, name, settings, engine.scheduler, engine.executor)
        elif role == "prefill":
            listener = Listener(context, kv_endpoint(settings.router, name))
            timeout, vocab_size = settings.worker_timeout, engine.config.vocab_size
            links = PrefillLinks(
                listener, Supplier(engine.scheduler, engine.executor, listener.send, vocab_size, timeout)
            )
        gc.freeze()  # or each full collection walks all of torch, in the middle of a step
        try:
            Worker(settings, engine, router, links).run()
        except wire.Refused as refusal:
            raise LaunchError(str(refusal)) from None


class Worker:
    def __init__(self, settings: Settings, engine: "Engine", router: Dialer, links: KvLinks) -> None:
        self._settings, self._engine, self._router, self._links = settings, engine, router, links
        self._scheduler = engine.scheduler
        self._clock = WatchClock()
        self._session = 0
        self._acceptances: list[Burst] = []
        self._reported = (0.0, wire.Stats())

    def run(self) -> None:
        self._register()
        loop = self._engine.loop
        while True:
            self._exchange(between_steps=True)
            if not loop.step(meanwhile=lambda: self._exchange(between_steps=False)):
                self._sleep()

    def _sleep(self) -> None:
        """Ask for the fills just planned, then wait until a socket has something or a heartbeat is due."""
        now = self._clock()
        self._links.advance(now, between_steps=True)
        self._report(now, between_steps=True)
        zmq.select([self._router.socket, *self._links.sockets()], [], [], wire.HEARTBEAT_SECONDS)

    def _exchange(self, between_steps: bool) -> None:
        """Serve every socket without blocking."""
        now = self._clock()
        if self._scheduler.has_bursts:  # a client is waiting for these
            self._report(now, between_steps)
        for frame, _ in self._router.receive():
            try:
                self._obey(wire.decode(frame, wire.to_worker), now)
            except wire.Garbage:
                self._links.counters["dropped_messages"] += 1
        self._links.receive(now)
        self._links.advance(now, between_steps)
        self._report(now, between_steps)

    def _obey(self, message: wire.ToWorker, now: float) -> None:
        match message:
            case wire.Submit(request):
                self._scheduler.add(request)
                self._acceptances.append(Burst(request.id, request.attempt, len(request.tokens)))
            case wire.Abort(id):
                self._scheduler.abort(id)
            case wire.Heartbeat():
                self._links.follow(message, now)
            case wire.Rejoin(session) if session == self._session:
                self._register()

    def _register(self) -> None:
        """Start afresh: the router has moved whatever we had."""
        engine, device = self._engine, self._engine.device
        for id in [id for id, job in self._scheduler.jobs.items() if not job.keeps_pages]:
            self._scheduler.abort(id)
        self._session += 1
        dtype = str(device.dtype).removeprefix("torch.")
        self._router.send(
            wire.Register(
                session=self._session,
                role=self._settings.disaggregation_mode,
                pid=os.getpid(),
                profile=wire.Profile(engine.identity, dtype, engine.limits.page_size, device.name),
                vocab_size=engine.config.vocab_size,
                context_length=engine.limits.context_length,
                stats=self._stats(),
                kv_endpoint=self._links.endpoint,
            )
        )

    def _report(self, now: float, between_steps: bool) -> None:
        bursts, self._acceptances = self._acceptances + self._scheduler.take_bursts(), []
        stats, (last_time, last_stats) = self._stats(), self._reported
        if not bursts and stats == last_stats and now - last_time < wire.HEARTBEAT_SECONDS:
            return
        self._reported = now, stats
        progress = None if between_steps else self._engine.device.progress()
        if not self._router.send(wire.Report(self._session, stats, progress, bursts)) and bursts:
            self._register()  # tokens were lost, perhaps a request's last

    def _stats(self) -> wire.Stats:
        scheduler, executor, pool = self._scheduler, self._engine.executor, self._scheduler.cache.pool
        counters: dict[str, float] = {**scheduler.counters, **executor.counters, **self._links.counters}
        counters["device_idle_seconds"] = executor.idle_seconds
        return wire.Stats(
            len(scheduler.running), len(scheduler.waiting), pool.in_use, pool.cached, pool.total, counters
        )
