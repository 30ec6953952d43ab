"""A whole fleet on one virtual clock."""

from itertools import count
from typing import Self

from baton.sim.clock import Clock
from baton.sim.device import RankGroup
from baton.sim.hooks import NO_HOOKS, Hooks
from baton.sim.layout import Layout, Workers
from baton.sim.models import BlankModel, CheckedModel, Model
from baton.sim.network import Network, router_address
from baton.sim.rank import Rank
from baton.sim.router import MemoryStore, SimulatedRouter
from baton.sim.state_store import SharedStore
from disagg import wire
from disagg.routing.fleet import Fleet
from engine.errors import LaunchError

_START_SECONDS = 60.0
_PROPORTION_BYTES = 1024  # in the larger of two kinds of blank page, so that the other can be in proportion


class Cluster:
    """Entering it waits until every worker is in service. With `checked`, pages have contents and replies are real."""

    def __init__(self, layout: Layout, checked: bool = False, hooks: Hooks = NO_HOOKS) -> None:
        self.layout, self.clock = layout, Clock()
        self.ranks: dict[str, Rank] = {}
        self._checked, self._numbers = checked, count()
        model = self._model(layout.workers[0])
        self._page_scale = sum(layout.nominal_bytes) / (model.page_bytes + model.rolling_page_bytes)
        self.network = Network(self.clock, self._page_scale, hooks)
        self.store = MemoryStore()
        self.shared = SharedStore(self.clock, layout.lease_seconds) if layout.routers > 1 else None
        self.network.routers = [router_address(index) for index in range(layout.routers)]
        self._launches = count()
        self.routers = [self._start_router(address) for address in self.network.routers]
        for workers in layout.workers:
            for _ in range(workers.count):
                self.start(workers)

    def __enter__(self) -> Self:
        def is_ready() -> bool:
            return all(len(each.fleet.membership.ready()) == len(self.ranks) for each in self.routers)

        if not self.clock.run(is_ready, _START_SECONDS):
            self.close()
            raise LaunchError("the simulated router cannot keep up with its workers' heartbeats")
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def router(self) -> SimulatedRouter:
        """The first."""
        return self.routers[0]

    @property
    def fleet(self) -> Fleet:
        return self.router.fleet

    def counters(self) -> dict[str, float]:
        """The fleet's, as far as its workers have reported them."""
        scales = dict.fromkeys(("kv_transfer_bytes", "kv_lent_bytes"), self._page_scale)
        return {name: value * scales.get(name, 1) for name, value in sorted(self.fleet.counters.items())}

    def start(self, workers: Workers) -> str:
        """Start one more worker of a kind, and give its id."""
        worker, voters = f"{workers.role}-{next(self._numbers)}", workers.dp_size if workers.dp_attention else 1
        shared = RankGroup(self.clock, voters)
        for index in range(workers.dp_size):
            info = wire.RankInfo(worker, 0, workers.role, index, (0,), voters)
            group = shared if voters > 1 else RankGroup(self.clock, 1)
            rank = Rank(self.network, self.layout, workers, info, group, self._model(workers))
            self.ranks[rank.name] = rank
        return worker

    def ranks_of(self, worker: str) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.info.worker == worker]

    def kill(self, worker: str) -> None:
        for rank in self.ranks_of(worker):
            rank.host.process.kill()
            del self.ranks[rank.name], self.network.nodes[rank.name]

    def replace_router(self, dead: SimulatedRouter) -> SimulatedRouter:
        """With a new process at its address."""
        router = self.routers[self.routers.index(dead)] = self._start_router(dead.address)
        return router

    def close(self) -> None:
        """A process that is left waiting would never be freed."""
        for rank in self.ranks.values():
            rank.host.process.kill()

    def _start_router(self, address: str) -> SimulatedRouter:
        return SimulatedRouter(self.network, self.layout, address, str(next(self._launches)), self.shared or self.store)

    def _model(self, workers: Workers) -> Model:
        if self._checked:
            return CheckedModel(workers.limits)
        sizes = self.layout.nominal_bytes
        unit = max(sizes) / _PROPORTION_BYTES if all(sizes) else max(sizes)
        return BlankModel(self.layout.vocab_size, *(round(size / unit) for size in sizes))
