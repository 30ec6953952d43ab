"""One rank of a simulated worker: the real `Worker`, put together as `disagg/workers/rank.py` does."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from baton.sim.clock import Clock
from baton.sim.device import Host, RankGroup
from baton.sim.engine import SimulatedEngine
from baton.sim.layout import Layout, Workers
from baton.sim.models import HashingMatcher, Model
from baton.sim.network import ROUTER, Network, Node, Sockets
from disagg import wire
from disagg.clock import WatchClock
from disagg.transfer.links import DecodeLinks, KvLinks, PrefillLinks
from disagg.transfer.sender import KvSender
from disagg.workers.admission import Admission
from disagg.workers.reconciler import Reconciler
from disagg.workers.worker import Worker
from engine.request import Grammar

TOKENIZER = "simulated"
_COMPILE_SECONDS = 0.02
_LONGEST_DOWNLOAD_SECONDS = 0.06


class Rank:
    def __init__(
        self,
        clock: Clock,
        network: Network,
        layout: Layout,
        workers: Workers,
        info: wire.RankInfo,
        group: RankGroup,
        model: Model,
    ) -> None:
        self.name, self.info, self.workers = f"{info.worker}.{info.rank}", info, workers
        self._clock, self._rng = clock, Random(f"{layout.seed}/{self.name}")
        self.host = Host(clock, workers, group, self._main, lambda: sockets.unread > 0)
        self.engine = SimulatedEngine(layout, workers.limits, model, self._rng, self.host)
        sockets = Sockets(network, self.name, self.host.process.nudge)
        self.node = network.nodes[self.name] = Node(clock, workers.link, sockets.deliver)
        links, limits, scheduler = self._links(layout, sockets), workers.limits, self.engine.scheduler
        identity = self.engine.identity
        hello = wire.Register(
            0, info, identity, TOKENIZER, layout.vocab_size, limits.context_length, wire.Stats(), links.endpoint
        )
        watch = WatchClock(lambda: clock.now)
        admission = Admission(scheduler, self._compile, layout.vocab_size, watch)
        reconciler = Reconciler(scheduler, partial(_Download, rng=self._rng))
        engine: Any = self.engine  # these have the methods of the real ones, but not their classes
        router: Any = sockets.dial(ROUTER)
        self.worker = Worker(hello, engine, admission, reconciler, router, links, _no_file, group.progress, watch)
        if group.size > 1:
            self.engine.loop.vote = partial(self.host.vote, on_wait=self.worker.report_waiting)

    def _main(self) -> None:
        sleeper: Any = self.host
        self.worker.run(sleeper)

    def _links(self, layout: Layout, sockets: Sockets) -> KvLinks:
        """Pages are grouped into messages by the size that they stand for."""
        engine, settings = self.engine, layout.settings
        if self.info.role == "decode":
            dial: Callable[[str], Any] = sockets.dial
            links = DecodeLinks(dial, settings.fleet, engine.scheduler, engine)
            links.receiver.fit(layout.page_bytes)
            return links
        if self.info.role == "prefill":
            listener: Any = sockets.listen()
            sender = KvSender(engine.scheduler, engine, listener.send, layout.vocab_size, settings.fleet.worker_timeout)
            sender.fit(layout.page_bytes)
            return PrefillLinks(listener, sender)
        return KvLinks()

    def _compile(self, grammar: Grammar) -> Future[Any]:
        future: Future[Any] = Future()
        self._clock.after(_COMPILE_SECONDS, lambda: None if future.cancelled() else future.set_result(HashingMatcher()))
        return future


class _Download:
    """A file's name is its digest, which is the number of its weights. One that is negative is refused."""

    def __init__(self, file: str, rng: Random) -> None:
        self.file, self.path = file, Path(file)
        self.result: wire.Prepared | None = None
        self._seconds = rng.random() * _LONGEST_DOWNLOAD_SECONDS
        self._began: float | None = None

    def advance(self, now: float) -> None:
        self._began = now if self._began is None else self._began
        if now - self._began >= self._seconds:
            self.result = wire.Prepared(self.file, self.file, "bad checkpoint" if int(self.file) < 0 else "")

    def receive(self, chunk: wire.WeightBytes) -> None:
        pass

    def close(self) -> None:
        pass


def _no_file(request: wire.ReadWeights) -> None:
    return None
