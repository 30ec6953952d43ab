"""Host memory and a store below the ranks' pools. The store dies, freezes, fills up, and loses and damages pages."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from math import inf
from random import Random
from typing import Any, Literal, TypeVar, get_args

from baton.sim.clock import Clock, Resource
from baton.sim.faults.rules import require
from baton.sim.faults.stage import PATIENCE, Stage
from disagg.tiers.interface import Tier
from disagg.tiers.memory_store import MemoryStore
from disagg.tiers.page_format import OVERHEAD

T = TypeVar("T")
Outage = Literal["store dies", "store freezes", "store is full", "store freezes for good"]
Harm = Literal["store loses pages", "store damages pages"]

_RECORD_BYTES = OVERHEAD + 64  # the largest


class _Thread(Resource):
    """A job takes effect at its end."""

    def __init__(self, clock: Clock, seconds: float, outages: dict[Outage, float], writes: bool = False) -> None:
        super().__init__(clock)
        self._seconds, self._outages, self._writes = seconds, outages, writes
        self._jobs: list[tuple[Future[Any], Callable[[], object]]] = []

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.append((future := Future[T](), job))
        self._clock.at(self.take(self._seconds), self._finish)
        return future

    def _finish(self) -> None:
        lasting = {outage: until for outage, until in self._outages.items() if until > self._clock.now}
        if "store freezes for good" in lasting:
            return
        if "store freezes" in lasting:
            self._clock.at(lasting["store freezes"], self._finish)
            return
        future, job = self._jobs.pop(0)
        if future.cancelled():
            return
        if "store dies" in lasting or (self._writes and "store is full" in lasting):
            future.set_exception(OSError("the store is out of order"))
        else:
            future.set_result(job())


class Tiers:
    """Half of the seeds have some."""

    def __init__(self, seed: int) -> None:
        self._rng = rng = Random(f"{seed}/tiers")
        self.has_host, self.has_store = rng.choice([(False, False)] * 4 + [(False, True), (True, True)] * 2)
        self.has_host |= not self.has_store and rng.random() < 0.15
        self._store = MemoryStore(rng.choice((8, 1000, 1000)) * _RECORD_BYTES)
        self._outages: dict[Outage, float] = {}  # when each ends

    def of_rank(self, clock: Clock) -> list[Tier]:
        rng, tiers = self._rng, []
        if self.has_host:
            both = _Thread(clock, 1e-4, {})
            tiers.append(Tier("host", MemoryStore(rng.choice((4, 1000)) * _RECORD_BYTES), both, both))
        if self.has_store:
            thread = partial(_Thread, clock, rng.choice((1e-4, 1e-4, 0.01, 0.06)), self._outages)
            tiers.append(Tier("store", self._store, thread(), thread(writes=True)))
        return tiers

    def strike(self, stage: Stage) -> None:
        """Now and then, beside the seed's other faults. An emptied pool sends the ranks to their tiers."""
        rng = self._rng
        if self.has_store and self._store.records and rng.random() < 0.25:
            fault: Any = rng.choice(get_args(Outage)[:3] * 2 + get_args(Outage)[3:] + get_args(Harm) * 3)
            stage.note(fault, fault)
            if fault in get_args(Harm):
                self._harm(fault)
            else:
                self._begin(stage, fault)
        if (self.has_host or self.has_store) and stage.cluster.ranks and rng.random() < 0.3:
            for pool in rng.choice(list(stage.cluster.ranks.values())).engine.scheduler.cache.pools:
                pool.release(pool.allocate(pool.available))

    def at_rest(self, stage: Stage) -> None:
        """No rank has a request left."""
        clock, caches = stage.cluster.clock, [rank.engine.scheduler.cache for rank in stage.cluster.ranks.values()]
        asked = [cache.tiers for cache in caches if cache.tiers]
        require(not any(each.lookups for each in asked), "a lookup outlived its request")
        require(not any(cache.restores for cache in caches), "a restore outlived its requests")
        require(sum(map(len, self._store.records.values())) <= self._store.capacity, "the store outgrew its size")
        if "store freezes for good" not in self._outages:
            is_back = clock.run(lambda: all(each.can_look_up for each in asked), clock.now + PATIENCE)
            require(is_back, "a store that has come back is not used again")
            tiers = [rank.worker.tiers for rank in stage.cluster.ranks.values()]
            is_saved = clock.run(lambda: not any(each.is_saving for each in tiers), clock.now + PATIENCE)
            require(is_saved, "pages are being saved for ever")

    def _begin(self, stage: Stage, outage: Outage) -> None:
        seconds = self._rng.choice((0.1, 0.5, 2.0))
        self._outages[outage] = inf if outage == "store freezes for good" else stage.cluster.clock.now + seconds
        stage.later(seconds, lambda: None)

    def _harm(self, harm: Harm) -> None:
        rng, records = self._rng, self._store.records
        keys = rng.sample(list(records), rng.choice((1, -(-len(records) // 2), len(records))))
        if harm == "store loses pages":
            self._store.drop(keys)
            return
        for key in keys:
            record, at = records[key], rng.randrange(len(records[key]))
            flipped = record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :]
            others = [each for each in records.values() if len(each) == len(record)]
            records[key] = rng.choice((flipped, record[:at], rng.choice(others))) or flipped
            self._store.used += len(records[key]) - len(record)
