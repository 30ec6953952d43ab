"""A trainer that shares the workers' devices, in some seeds, beside their other faults."""

from functools import partial
from random import Random

from baton.sim.faults.calls import Calls
from baton.sim.faults.stage import TIMEOUT, Stage
from engine.machine.memory import MemoryTag

_ALL: tuple[MemoryTag, ...] = "weights", "kv_cache"
_ONE_SEED_IN = 7


class Sharing:
    def __init__(self, stage: Stage, calls: Calls) -> None:
        self._stage, self._calls, self._rng = stage, calls, Random(f"{stage.cluster.layout.seed}/sharing")
        self._is_on = self._rng.randrange(_ONE_SEED_IN) == 0

    def strike(self) -> None:
        """Now and then. A trainer that dies leaves the memory released, until an operator comes."""
        rng, running = self._rng, self._stage.running
        if self._is_on and running and rng.random() < 0.2:
            if any(rank.engine.scheduler.running for rank in self._stage.cluster.ranks.values()):
                self._stage.note("requests are running", "released under requests")
            self._calls.release_memory(rng.choice((_ALL, _ALL, _ALL[:1], _ALL[1:])), rng.choice(running))
            if rng.random() < 0.9:
                self._stage.later(rng.choice((0.0, 0.1, 1.5 * TIMEOUT)), partial(self._go_on, rng.random() < 0.5))

    def _go_on(self, updates: bool) -> None:
        if running := self._stage.running:
            self._calls.resume_memory(("weights",), router := self._rng.choice(running))
            if updates:
                self._calls.update(router)
            self._calls.resume_memory(("kv_cache",), router)
