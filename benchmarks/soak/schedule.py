"""The order of a soak: every kind of disturbance once, then random rounds until the time is up, and an orderly end."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.replicated.members import Store
from benchmarks.soak import leftovers
from benchmarks.soak.calls import ADAPTERS, HOLDS, MODES, SOURCES, Calls
from benchmarks.soak.checkpoints import Models
from benchmarks.soak.clients import OUTLIVED, REFUSALS, RESUMED, UNLOADED, Load
from benchmarks.soak.disturbances import Disturbances
from benchmarks.soak.explain import CROSSED, KEPT
from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import Fleet, wait
from benchmarks.soak.resources import FEWEST_SAMPLES, Resources
from benchmarks.soak.rig import Rig, node, rigged
from benchmarks.soak.traffic import COMPLETIONS, ROUTES
from tests.disagg.weights.trainer import Remote
from tests.etcd import EtcdCluster, free_ports

CLIENTS, NEW_TOKENS = 8, 120
STORE_BYTES = 8 << 20
# Pools, tiers and slots so small that all run out.
_WORKER = ["--max-total-tokens", 1056, "--max-rolling-pages", 48, "--max-running-requests", 16, "--threads", 1]
_WORKER += ["--chunked-prefill-size", 96, "--local-prefill-tokens", 24, "--kv-store-size", STORE_BYTES / 2**30]
_WORKERS: dict[str, list[object]] = {
    "prefill": ["--max-loras-per-batch", 2],
    "decode-0": ["--max-loras-per-batch", 1, "--dp-size", 2, "--enable-dp-attention"],  # a leaked slot would hang it
    "decode-1": ["--max-loras-per-batch", 2, "--kv-host-cache-size", 0.002],
}
_CALM_ETCD = "--heartbeat-interval=100", "--election-timeout=500"

_FEATURES = *ROUTES, "streamed", "unstreamed", "grammar", "masks", "n > 1", "adapter"
_FROM_TRAFFIC = ["KV bytes transferred", "tokens restored from the store", "accepted drafts", "guard syncs", RESUMED]
_FROM_TRAFFIC += ["retractions for want of pages", "replies with tool calls", "hang-ups in a stream", UNLOADED]
_FROM_TRAFFIC += ["hang-ups before a reply", *(f"exact requests, {feature}" for feature in _FEATURES)]
_IN_A_LONG_RUN = [f"{RESUMED}, {route}" for route in ROUTES]
_IN_A_LONG_RUN += ["tokens restored from host memory", "rests with the store nearly full", "stored responses deleted"]
_MOST_TRIES = 60

Proofs = dict[str, Callable[[], object]]  # what must be counted, and what brings that about


class Soak:
    def __init__(self, rig: Rig, trainer: object, folder: Path, seed: int) -> None:
        self.resources = Resources(rig.fleet)
        self._rig, self._fleet, self._folder, self._rng = rig, rig.fleet, folder, random.Random(seed)
        self._calls, self._disturb = Calls(rig, trainer, self._rng), Disturbances(rig, self._rng)
        self._totals: Counter[str] = Counter()

    def totals(self) -> Counter[str]:
        return self._totals + self._rig.totals() + self._calls.totals + self._disturb.totals

    def do_everything_once(self) -> None:
        """It waits for events and not for the clock, so a slow host only makes it longer."""
        calls, disturb = self._calls, self._disturb
        updates = [partial(calls.update, *how) for how in zip(MODES, cycle(SOURCES))]
        causes: list[Callable[[], object]] = [partial(calls.load_adapter, name) for name in ADAPTERS]
        causes += [partial(disturb.kill, "decode", calls.update), *(partial(calls.hold, mode) for mode in HOLDS)]
        causes += [partial(disturb.kill, "prefill"), *updates, partial(disturb.drain, "decode"), disturb.kill_store]
        causes += [partial(calls.change_adapter, unloads) for unloads in (False, True)]
        causes += [calls.abort_all, calls.flush, partial(disturb.terminate, "prefill")]
        for cause in causes:
            cause()
            self._leave_alone()
        proofs: Proofs = {
            CROSSED: calls.update,
            f"{KEPT}, {COMPLETIONS}": partial(self._update_in_place_under, COMPLETIONS),
            "aborted prefixes": calls.abort_all,
            "failovers": partial(disturb.kill, "decode"),
            "failed calls to the store": disturb.kill_store,
            OUTLIVED: disturb.kill_router,
        }
        prove(proofs | dict.fromkeys(_FROM_TRAFFIC, self._rig.clients.rush), self.totals, self._leave_alone)
        self._rest()

    def go_on_until(self, deadline: float, report: Callable[[], object]) -> None:
        """Each worker is spared in one half, so that each has a long life."""
        for spared, end in ((("prefill", "decode-0"), (time.monotonic() + deadline) / 2), (("decode-1",), deadline)):
            self._disturb.spared, rounds = {each.process.pid for each in self._fleet.nodes if each.name in spared}, 0
            while rounds < FEWEST_SAMPLES or time.monotonic() < end:
                self._round(["decode"] if "prefill" in spared else ["decode", "prefill"])
                rounds += 1
                report()
        proofs: Proofs = {f"{KEPT}, {route}": partial(self._update_in_place_under, route) for route in ROUTES}
        prove(proofs | dict.fromkeys(_IN_A_LONG_RUN, partial(self._round, ["decode"])), self.totals, report)
        self._rest()

    def stop(self) -> None:
        """From rest. SIGTERM must leave only the saved state and the files that it names."""
        fleet = self._fleet
        adapters = fleet.info(fleet.routers[0])["adapters"].values()
        for each in reversed(fleet.nodes):
            each.signal(signal.SIGTERM)
        self._check_leftovers(list(adapters), routers=0)
        fleet.check_log()

    def _round(self, roles: list[str]) -> None:
        disturb, rng = self._disturb, self._rng

        def call() -> bool:
            self._calls.any()
            self._leave_alone(rng.uniform(0, 3))
            return self._fleet.is_whole

        call()
        for kind in rng.sample([*roles, "router", "store"], 2):
            during = rng.choice([None, partial(self._calls.any, repeatable=kind == "router")])
            if kind in roles:
                kill, freeze = partial(disturb.kill, during=during), partial(disturb.freeze, seconds=rng.uniform(0, 2))
                losses: list[Callable[[str], None]] = [kill, freeze, disturb.drain, disturb.terminate]
                rng.choices(losses, [5, 1, 1, 1])[0](kind)
            else:
                (disturb.kill_router if kind == "router" else disturb.kill_store)(during)
            call()
        self._rig.wait(call, "every worker to be back")
        self._rest()

    def _update_in_place_under(self, route: str) -> None:
        self._rig.clients.route = route
        self._rig.wait_for_work()
        self._leave_alone(1)
        self._calls.update("in_place")
        self._rig.clients.route = ""
        self._leave_alone(1)

    def _leave_alone(self, seconds: float = 0.2) -> None:
        """No call retracts a request meanwhile, so only a full pool can."""
        before = self._fleet.counters()["rebootstraps"]
        self._rig.let_clients_work(seconds)
        self._totals["retractions for want of pages"] += self._fleet.counters()["rebootstraps"] - before
        if self._rig.clients.totals()[REFUSALS]:
            raise Fault("a request was refused for want of a worker, though one was always left")

    def _rest(self) -> None:
        fleet, etcd, store = self._fleet, self._fleet.etcd, self._fleet.store
        assert etcd and store
        self._rig.wait(lambda: fleet.is_whole, "every worker to be back")
        self._calls.update()  # a host deletes the files that a killed process held when it next gets one
        self._rig.rest()
        for key in etcd.keys("/baton/responses/index/"):
            if key.endswith("/response"):
                fleet.http.delete(f"{fleet.any_router().url}/v1/responses/{key.split('/')[-2]}").raise_for_status()
                self._totals["stored responses deleted"] += 1
        self._check_leftovers(list(fleet.info(fleet.routers[0])["adapters"].values()), len(fleet.routers))
        if (size := leftovers.stored_bytes(store.url)) > STORE_BYTES:
            raise Fault(f"the store has {size} bytes of pages, and its size is {STORE_BYTES}")
        self._totals.update({"rests": 1, "rests with the store nearly full": size > 0.9 * STORE_BYTES})
        self.resources.sample()

    def _check_leftovers(self, adapters: list[str], routers: int) -> None:
        """Some take a moment to go, as a killed router's entry does."""

        def found() -> list[str]:
            assert self._fleet.etcd
            own = (each for node in self._fleet.nodes for each in leftovers.of_node(node, adapters))
            return [*own, *leftovers.of_sockets(self._folder), *leftovers.of_etcd(self._fleet.etcd, routers)]

        wait(lambda: not found(), lambda: f"leftovers to go: {'; '.join(found())}", self._rig.raise_any_fault)


def prove(proofs: Proofs, totals: Callable[[], Counter[str]], between: Callable[[], object]) -> None:
    for name, cause in proofs.items():
        tries = 0
        while not totals()[name]:
            if (tries := tries + 1) > _MOST_TRIES:
                raise Fault(f"the run never saw any {name}")
            cause()
            between()


@contextmanager
def soak(folder: Path, models: Models, seed: int, think: float = 0, flags: Sequence[str] = ()) -> Iterator[Soak]:
    """`folder` gets the logs and sockets, so its path must be short. `flags` are for the workers."""
    drafter = "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", models.drafters[0]
    shared = *drafter, "--speculative-num-steps", 3, "--worker-timeout", 60
    endpoints, store = [f"ipc://{folder}/{name}" for name in "ab"], Store(free_ports(1)[0], folder / "store.log")
    with EtcdCluster(1, *_CALM_ETCD) as etcd, Remote("") as trainer:
        own = *shared, "--state-store", f"{etcd.url}?lease=5", "--worker-endpoint"
        routers = [node(f"router-{at}", folder, models, "router", *own, each) for at, each in enumerate(endpoints)]
        common = *shared, *_WORKER, *flags, "--router", ",".join(endpoints), "--kv-store", store.url
        workers = [
            node(name, folder, models, "worker", *common, *more, "--disaggregation-mode", name.partition("-")[0])
            for name, more in _WORKERS.items()
        ]
        with rigged(
            Fleet(routers, workers, etcd, store), models, Load(CLIENTS, NEW_TOKENS, seed, ADAPTERS, think)
        ) as rig:
            yield Soak(rig, trainer, folder, seed)
