"""One rank of a simulated worker: the real `Worker`, put together as `disagg/workers/rank.py` does."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from baton.sim.clock import Process
from baton.sim.device import Host, RankGroup
from baton.sim.engine import SimulatedEngine
from baton.sim.fabric import SimulatedFabric
from baton.sim.layout import Layout, Workers
from baton.sim.models import CheckedModel, HashingMatcher, Model
from baton.sim.network import Network, Sockets
from disagg import wire
from disagg.clock import WatchClock
from disagg.staging import Staging
from disagg.tiers.tiers import attach_tiers
from disagg.transfer.links import SocketLinks
from disagg.workers.adapters import AdapterShelf
from disagg.workers.routers import Routers
from disagg.workers.worker import Worker
from engine.request import Grammar

TOKENIZER = "simulated"
_BROKEN_READS = _FAILED_CHECKS = _LOST_MATCHERS = 0.05
_COMPILE_SECONDS = 0.02
_LONGEST_DOWNLOAD_SECONDS = 0.06


class Rank:
    def __init__(
        self, network: Network, layout: Layout, workers: Workers, info: wire.RankInfo, group: RankGroup, model: Model
    ) -> None:
        name, vocab_size, clock, hooks = f"{info.worker}.{info.rank}", layout.vocab_size, network.clock, network.hooks
        self.name, self.info, self.workers, self._clock = name, info, workers, clock
        rng, process = Random(f"{layout.seed}/{name}"), Process(clock, lambda: self.worker.run(self.host))
        sockets = Sockets(network, name, process.nudge)
        self.node = network.join(name, workers.link, sockets.deliver)
        routers = Routers(sockets, WatchClock(lambda: clock.now), layout.settings.fleet.worker_timeout)
        self.host: Host = Host(clock, workers, group, process, sockets, routers, hooks)
        group.hosts.append(self.host)
        self.engine = engine = SimulatedEngine(layout, workers.limits, model, rng, self.host, name, hooks)
        settings = replace(layout.settings.fleet, disaggregation_mode=info.role)
        fabric = None
        if settings.disaggregation_transfer_backend == "nixl" and isinstance(model, CheckedModel):
            fabric = SimulatedFabric(network.agents, model, lambda: rng.random() < _BROKEN_READS)
        links = SocketLinks(
            settings, sockets, sockets.listen(), engine.scheduler, engine, vocab_size, layout.nominal_bytes, fabric
        )
        self._loses_matcher = lambda: isinstance(model, CheckedModel) and rng.random() < _LOST_MATCHERS
        self.offers = links.sender.offers
        serves = engine.identity, TOKENIZER, vocab_size, workers.limits.context_length
        hello = wire.Register(0, info, *serves, wire.Stats(), links.endpoint, takes_adapters=True)
        download = partial(_Download, rng=rng)
        shelf = AdapterShelf(partial(download, on_pass=engine.adapters.add), engine.adapters.remove)
        tiers = attach_tiers(
            hooks.open_tiers(clock), engine.scheduler, engine, settings.worker_timeout, layout.nominal_bytes
        )
        self.worker: Worker = Worker(
            hello, engine, routers, links, group.progress, self._compile, download, shelf, tiers=tiers
        )

    def _compile(self, grammar: Grammar) -> Future[HashingMatcher]:
        future, matcher = Future[HashingMatcher](), HashingMatcher(self._loses_matcher)
        self._clock.after(_COMPILE_SECONDS, lambda: None if future.cancelled() else future.set_result(matcher))
        return future


class _Download:
    """A file's name is its digest, which is the number of its weights. One that is negative is refused."""

    def __init__(self, staging: Staging, rng: Random, on_pass: Callable[[str], object] = lambda file: None) -> None:
        self.staging, self.path, self._on_pass = staging, Path(staging.file or ""), on_pass
        self.result: wire.Prepared | None = None
        self._seconds = rng.random() * _LONGEST_DOWNLOAD_SECONDS
        self._fails_check = self._seconds < _FAILED_CHECKS * _LONGEST_DOWNLOAD_SECONDS
        self._began: float | None = None

    def advance(self, now: float) -> None:
        self._began = now if self._began is None else self._began
        if now - self._began < self._seconds:
            return
        if file := self.staging.file:
            self.result = wire.Prepared(self.staging.ticket, file, "bad checkpoint" if int(file) < 0 else "")
            if not self.result.error:
                self._on_pass(file)
        else:
            self.result = wire.Prepared(self.staging.ticket, error="bad checkpoint" if self._fails_check else "")

    def receive(self, chunk: wire.WeightBytes) -> None:
        pass

    def close(self) -> None:
        pass
