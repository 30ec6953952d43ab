"""The short timeouts, on virtual time, which shows both that one is not early and that it is not late."""

import asyncio
import selectors
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock, patch

import aiohttp

from baton.launch import supervisor
from baton.sim.clock import Clock
from baton.sim.cluster import Cluster
from baton.sim.layout import Layout, Workers
from disagg import wire
from disagg.etcd import Address, Etcd
from disagg.routing.etcd_store import EtcdStore
from disagg.tiers.memory_store import MemoryStore
from disagg.workers import health
from engine.errors import LaunchError
from engine.limits import Limits
from engine.settings import FleetSettings, Settings, StateSettings
from tests.disagg.routing.bench import Bench
from tests.disagg.tiers.test_queues import TIMEOUT, Site
from tests.limits.case import WORKS, Case

_TICK = wire.HEARTBEAT_SECONDS
WORKER_SECONDS = FleetSettings().worker_timeout
_NOWHERE = "etcd://127.0.0.1:1,127.0.0.1:2"  # no socket is opened


def timeout_case(words, shape, measure, step):
    """`measure(rigs)` gives the time at which it happens, which must be within a step of the limit."""

    def trial(rigs, limit):
        time = measure(rigs)
        return tuple(WORKS if time > each else f"it has happened, at {time}" for each in (limit - step, limit + step))

    return Case(words, shape, "own", trial, "it has happened")


def _loss(harm):
    """Just after a heartbeat, which is the worst time."""

    def measure(_):
        with Cluster(Layout((Workers("null", 1, Limits(64, 8, 16, 1, 16)),))) as cluster:
            clock, (rank,) = cluster.clock, cluster.ranks.values()
            clock.run(deadline=(start := 4 * _TICK + 0.001))
            assert cluster.fleet.has_workers
            harm(cluster, rank)
            assert clock.run(lambda: not cluster.fleet.has_workers, 600)
            return clock.now - start

    return measure


def _close(cluster, rank):
    cluster.kill(rank.info.worker)


def _freeze(_, rank):
    rank.host.process.is_frozen = True


def update_without_workers(_):
    (bench := Bench("a")).tick(0)
    outcome = bench.call(bench.fleet.control.update("file", "v1"))
    bench.closed.add("a")
    while not outcome and bench.now < 600:
        bench.tick()
    assert str(outcome[0]) == "no worker is ready"
    return bench.now


def frozen_tier(_):
    """A lookup asks for no bytes."""
    site = Site(MemoryStore(1 << 20))
    site.reader.is_frozen = True
    site.add()
    site.turn(1)
    while not site.tiers.counters["kv_store_failures"] and site.now < TIMEOUT:
        site.turn(1, 0.01)
    return site.now / TIMEOUT


def _supervised(has_ended, seconds):
    """The times at which its process is started, and killed. It is in the fleet for the first moment only."""
    clock, starts, kills = Clock(), [], []

    def start(*_, **__):
        starts.append(clock.now)
        return Mock(has_ended=lambda: has_ended, kill=lambda: kills.append(clock.now), traceback="")

    with patch.multiple(supervisor, Child=start, time=SimpleNamespace(monotonic=lambda: clock.now), log=Mock()):
        (worker := supervisor._Worker(Settings(), "")).supervise(["ready"], 0)
        while (now := clock.now + 0.01) < seconds and not kills:
            clock.now = now
            worker.supervise([], 0.01)
    return starts, kills


def _delays():
    return [later - earlier for earlier, later in pairwise(_supervised(True, 200)[0])]


def wedged_worker(rigs):
    clock = Clock()
    time = SimpleNamespace(time=lambda: clock.now, sleep=lambda seconds: clock.run(deadline=clock.now + seconds))
    fakes = {"time": time, "WatchClock": lambda: time.time, "os": Mock(_exit=Mock(side_effect=SystemExit))}
    (watched := health.Health(FleetSettings(), "w.0")).note(1)
    clock.at(600, Mock(side_effect=AssertionError("it never exits")))
    with patch.multiple(health, **fakes), suppress(SystemExit):
        watched._watch(rigs.folder / "w.0.health")
    return clock.now / WORKER_SECONDS


class _Skipping(selectors.DefaultSelector):
    """An event loop on it skips every wait."""

    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return super().select(0)


def _on_virtual_time(exchange, work):
    """The time at which `work` ends, if this is what becomes of each request to a member of etcd."""
    loop = asyncio.SelectorEventLoop(selector := _Skipping())
    loop.time = lambda: selector.now
    with patch("asyncio.events.new_event_loop", lambda: loop), patch.object(Etcd, "_exchange", exchange):
        work()
    return selector.now


def silent_member(_):
    async def exchange(_, member, *request):
        await asyncio.sleep(0 if member else 600)
        return {"header": {}, "ID": "1"}

    return _on_virtual_time(exchange, lambda: asyncio.run(Etcd(Address.parse(_NOWHERE)).grant(10)))


def launch_without_etcd(rigs):
    def launch():
        with suppress(LaunchError):
            EtcdStore(Address.parse(_NOWHERE), StateSettings(weights_dir=str(rigs.folder / "weights")), int)
            raise AssertionError("it has started")

    return _on_virtual_time(Mock(side_effect=aiohttp.ClientConnectorError(Mock(), ConnectionRefusedError())), launch)


CASES = [
    timeout_case("connection is noticed within #", "simulated", _loss(_close), 0.01),
    timeout_case("is given up. Default: `#`", "simulated", _loss(_freeze), 2 * _TICK),
    timeout_case("an update waits up to # for one", "no worker", update_without_workers, 2 * _TICK),
    timeout_case("A read gets # of `--worker-timeout`", "frozen", frozen_tier, 0.005),
    timeout_case("grows from # to", "restarts", lambda _: min(_delays()), 0.05),
    timeout_case("0.5 to #", "restarts", lambda _: max(_delays()), 0.05),
    timeout_case("frozen for # timeouts", "killed", lambda _: _supervised(False, 200)[1][0] / WORKER_SECONDS, 0.01),
    timeout_case("frozen for # timeouts", "--health-dir", wedged_worker, 0.05),
    timeout_case("or silent for #", "etcd", silent_member, 0.1),
    timeout_case("the state within # of its launch", "refused", launch_without_etcd, 0.5),
]
