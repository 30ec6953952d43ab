"""What is done to the fleet's processes while the clients run."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.soak.rig import Rig
from benchmarks.soak.traffic import Json

Call = Callable[[], object] | None


class Disturbances:
    """None waits for a worker to be replaced, so the next may meet one that is starting."""

    def __init__(self, rig: Rig, rng: random.Random) -> None:
        self.totals: Counter[str] = Counter()
        self.spared: set[int] = set()  # the pids of workers that must live on, for their memory to be judged
        self.spares_last = True  # requests wait for a decode worker for only a minute, which a loaded host may need
        self._rig, self._fleet, self._rng = rig, rig.fleet, rng

    def kill(self, role: str, during: Call = None) -> None:
        victim = self._victim(role)
        with self._racing(during):
            self._end(victim, signal.SIGKILL, "worker_pid" if self._rng.random() < 0.2 else "pid")
        self.totals[f"kills, {role}"] += 1

    def kill_router(self, during: Call = None) -> None:
        """The last, so that the first lives long enough to be judged. It is back when this returns."""
        rig, fleet, victim = self._rig, self._fleet, self._fleet.routers[-1]

        def has_streams() -> bool:
            rig.clients.rush()
            return fleet.metrics(victim)["open_requests"] > 2

        rig.wait(has_streams, "requests to be open at the router")
        with rig.history.outages.changing(None), self._racing(during), fleet.without(victim):
            rig.wait(lambda: fleet.is_whole, "the router to be back")
        self.totals["kills, router"] += 1

    def kill_store(self, during: Call = None) -> None:
        store = self._fleet.store
        assert store
        self._rig.wait_for_work()
        with self._racing(during):
            store.signal(signal.SIGKILL)
        self._rig.let_clients_work(self._rng.uniform(0, 1))
        store.start()
        self.totals["kills, store"] += 1

    def drain(self, role: str) -> None:
        victim = self._victim(role)
        self._fleet.call("/drain_worker", json={"id": victim["id"]})
        self._rig.wait(
            lambda: not any(rank["pages_in_use"] for rank in self._fleet.ranks(id=victim["id"])),
            "a drained worker's pages to come back",
        )
        self._end(victim, signal.SIGTERM, "worker_pid")
        self.totals["drains"] += 1

    def terminate(self, role: str) -> None:
        self._end(self._victim(role), signal.SIGTERM, "worker_pid")
        self.totals["terminations"] += 1

    def freeze(self, role: str, seconds: float | None = None) -> None:
        """For this long, or until the routers have given it up."""
        victim, fleet = self._victim(role), self._fleet
        os.kill(victim["pid"], signal.SIGSTOP)
        try:
            if seconds is None:
                self._rig.wait(lambda: not fleet.ranks(pid=victim["pid"]), "the router to notice a frozen worker")
            time.sleep(seconds or 0)
        finally:
            os.kill(victim["pid"], signal.SIGCONT)
        self._rig.wait(lambda: fleet.ranks(pid=victim["pid"]), "a woken worker to rejoin")
        self.totals["freezes"] += 1

    @contextmanager
    def _racing(self, call: Call) -> Iterator[None]:
        if not call:
            yield
            return
        with ThreadPoolExecutor(1) as pool:
            made = pool.submit(call)
            time.sleep(self._rng.uniform(0, 0.3))
            yield
            made.result()
        self.totals["kills that raced a call"] += 1

    def _victim(self, role: str) -> Json:
        fleet = self._fleet

        def has_heir() -> bool:
            needs_one = role == "decode" and self.spares_last
            return not needs_one or all(len(fleet.workers(each, role=role)) > 1 for each in fleet.routers)

        def victims() -> list[Json]:
            self._rig.clients.rush()
            ready = fleet.ranks(role=role, state="ready")
            busy = {rank["worker_pid"] for rank in ready if rank["running"] or role == "prefill"}
            return [rank for rank in ready if rank["worker_pid"] in busy - self.spared]

        self._rig.wait(has_heir, f"a second {role} worker")
        return self._rng.choice(self._rig.wait(victims, f"a {role} worker that can be spared"))

    def _end(self, victim: Json, number: signal.Signals, pid: str) -> None:
        self._fleet.end(victim, number, pid)
        self._rig.wait(lambda: not self._fleet.ranks(id=victim["id"]), f"{victim['id']} to leave the fleet")
