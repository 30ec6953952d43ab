"""Kills and freezes the members of a fleet, several at a time, each while streams are open on it."""

import asyncio
import random
import signal
from collections import Counter
from pathlib import Path

from benchmarks.replicated.clients import SILENCE_SECONDS, Clients
from benchmarks.replicated.control import Operator
from benchmarks.replicated.fleet import WORKER_TIMEOUT, Fleet, running_fleet
from benchmarks.replicated.members import Baton, Member
from benchmarks.soak.fault import Fault

# Each lane has one member down at a time. With its two, etcd now and then loses its quorum.
_LANES = "router", "decode worker", "prefill worker", "etcd member", "etcd member", "KV store"
_ROUND = ["router", "decode worker"] * 3 + ["prefill worker", "etcd member", "KV store"] * 2
_CLIENTS = 8
_COUNTERS = {
    "resumed_streams": "replays that a router verified",
    "failovers": "failovers",
    "kv_transfer_bytes": "KV bytes transferred",
    "kv_store_restored_tokens": "tokens restored from the store",
    "kv_store_failures": "failed calls to the store",
}


class Faults:
    def __init__(self, fleet: Fleet, clients: Clients, count: int, seed: int) -> None:
        self.totals = Counter[str]()
        self._fleet, self._clients, self._rng = fleet, clients, random.Random(seed)
        rounds = [self._rng.sample(_ROUND, len(_ROUND)) for _ in range(0, count, len(_ROUND))]
        self._left = [kind for each in rounds for kind in each][:count]
        self._down: set[Member] = set()
        self._begun = Counter[str]()

    async def run(self, operator: Operator) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                lanes = [group.create_task(self._lane(kind)) for kind in _LANES]
                while not all(each.done() for each in lanes):
                    await operator.take_turn()
        except* Fault as faults:
            raise faults.exceptions[0] from None

    async def _lane(self, kind: str) -> None:
        while kind in self._left:
            if kind not in self._left[: len(_ROUND)]:  # the quick lanes keep pace with the slow ones
                await asyncio.sleep(0.05)
                continue
            self._left.remove(kind)
            up = [each for each in self._fleet.members if each.kind == kind and each not in self._down]
            self._down.add(victim := self._rng.choice(up))
            self._begun[kind] += 1
            await self._disturb(victim, kills=self._begun[kind] % 2 == 1)
            self._down.remove(victim)

    async def _disturb(self, victim: Member, kills: bool) -> None:
        fleet, rng = self._fleet, self._rng
        await fleet.note_counters(victim)
        await fleet.until(lambda: self._streams_on(victim), f"a stream to be open on {victim.name}")
        streams, verb = self._streams_on(victim), "kills" if kills else "freezes"
        victim.signal(signal.SIGKILL if kills else signal.SIGSTOP)
        fleet.forget(victim)
        self.totals.update({"faults": 1, f"{verb}, {victim.kind}": 1, f"open streams hit, {victim.kind}": streams})
        print(f"fault {self.totals['faults']}: {verb} {victim.name} under {streams} streams", flush=True)
        if kills:
            victim.start()
        else:  # half of them wake before they are given up
            noticed = SILENCE_SECONDS if victim.kind == "router" else WORKER_TIMEOUT
            await asyncio.sleep(rng.uniform(0, noticed) if rng.random() < 0.5 else noticed + 0.5)
            victim.signal(signal.SIGCONT)
        await fleet.until_it_serves(victim)

    def _streams_on(self, victim: Member) -> int:
        """Any stream may come to need etcd, the store or a prefill worker."""
        if isinstance(victim, Baton) and victim.kind == "decode worker":
            return min((rank["running"] for rank in self._fleet.ranks(victim)), default=0)
        return self._clients.midway(victim.url if isinstance(victim, Baton) else "")


async def outlive(model: Path, log: Path, count: int, new_tokens: int, seed: int = 0) -> Counter[str]:
    """Raises Fault."""
    async with running_fleet(model, log) as fleet:
        clients = Clients(fleet, new_tokens, seed)
        faults, operator = Faults(fleet, clients, count, seed), Operator(fleet, seed)
        async with clients.running(_CLIENTS):
            await faults.run(operator)
        await fleet.until_at_rest()
        await operator.until_all_agree()
        for router in fleet.routers:
            await fleet.note_counters(router)
        counters = fleet.counters()
        named = Counter({name: counters[key] for key, name in _COUNTERS.items()})
        return faults.totals + clients.totals + operator.totals + named
