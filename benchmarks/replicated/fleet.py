"""Starts the fleet, and keeps what its routers last said about it."""

import asyncio
import re
import signal
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from benchmarks.replicated.members import Baton, EtcdMember, Member, Store
from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import check_log
from benchmarks.soak.traffic import CONTEXT_LENGTH, Json
from tests.etcd import EtcdCluster, free_ports

PATIENCE_SECONDS = 120  # for any one event
WORKER_TIMEOUT = 1
_POLL_SECONDS = 0.1
_ANSWER = aiohttp.ClientTimeout(total=2)
# A pool so small that pages must come back from the store.
_WORKER = ["--threads", 1, "--max-total-tokens", 4096, "--max-running-requests", 16, "--local-prefill-tokens", 0]


class Fleet:
    def __init__(self, model: Path, log: Path, folder: str, etcd: EtcdCluster, session: aiohttp.ClientSession) -> None:
        self.session, self._log = session, log
        self._views: dict[Baton, list[Json]] = {}  # each router's ranks, if it answered the last time
        self._labels: dict[Baton, str] = {}  # of the weights, as each router last gave it
        self._counters: dict[int, dict[str, float]] = {}  # by pid, so that the dead count too
        self._store = Store((ports := free_ports(4))[0], log)
        self.etcd = [EtcdMember(etcd, index) for index in range(len(etcd.hosts))]

        def baton(kind: str, name: str, command: str, *flags: object, port: int = 0) -> Baton:
            common = ["--context-length", CONTEXT_LENGTH, "--incremental-streaming-output", "--status-interval", 0]
            words = [command, model, *common, "--port", port, "--weights-dir", f"{folder}/{name}", *flags]
            member = Baton(kind, name, words, log)
            member.url = f"http://127.0.0.1:{port}" if port else ""
            return member

        endpoints, timeout = [f"ipc://{folder}/{name}" for name in "ab"], ("--worker-timeout", WORKER_TIMEOUT)
        shared = "--state-store", f"{etcd.url}?lease=3", *timeout
        self.routers = [
            baton("router", f"router-{index}", "router", *shared, "--worker-endpoint", each, port=ports[1 + index])
            for index, each in enumerate(endpoints)
        ]
        flags = *_WORKER, *timeout, "--router", ",".join(endpoints), "--kv-store", self._store.url
        self.workers = [
            baton(f"{role} worker", f"{role}-{index}", "worker", *flags, "--disaggregation-mode", role)
            for index, role in enumerate(["decode", "decode", "prefill"])
        ]
        plain = "--prefill-workers", 0, "--threads", 1, "--max-total-tokens", 16384, "--worker-timeout", 120
        self.reference = baton(
            "", "reference", "serve", *plain, "--state-store", f"file://{folder}/state", port=ports[3]
        )
        self.programs = [self._store, *self.routers, *self.workers, self.reference]
        self.members: list[Member] = [*self.routers, *self.workers, *self.etcd, self._store]

    def ranks(self, worker: Baton) -> list[Json]:
        """As each router that knows it sees it."""
        pid = worker.process and worker.process.pid
        return [rank for ranks in self._views.values() for rank in ranks if rank["pid"] == pid]

    def labels(self) -> set[str]:
        """Of the weights, at the routers that answer and at their ranks in service."""
        ranks = [rank for ranks in self._views.values() for rank in ranks if rank["state"] == "ready"]
        return {self._labels[router] for router in self._views} | {rank["weight_version"] for rank in ranks}

    async def serves(self, member: Member) -> bool:
        if isinstance(member, EtcdMember):
            return await member.answers(self.session)
        if isinstance(member, Store):
            return await member.answers()
        assert isinstance(member, Baton)
        if member.url:
            return await self._get(member, "/ready") is not None
        return {rank["state"] for rank in self.ranks(member)} == {"ready"}

    async def until_it_serves(self, member: Member) -> None:
        await asyncio.sleep(2 * _POLL_SECONDS)  # so that the views are from after the fault
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not await self.serves(member):
            await self._pause(deadline, f"{member.name} to serve")

    async def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            await self._pause(deadline, what)

    async def until_whole(self) -> None:
        def is_whole() -> bool:
            return all([rank["state"] for rank in self.ranks(each)] == ["ready"] * 2 for each in self.workers)

        await self.until(is_whole, "both routers to have every worker")

    async def until_at_rest(self) -> None:
        """Every request that a lost router or client left behind has ended, and its pages have come back."""
        await self.until_whole()
        held = "pages_in_use", "rolling_pages_in_use", "running", "queued"
        await self.until(
            lambda: not any(rank[name] for ranks in self._views.values() for rank in ranks for name in held),
            "every page to come back",
        )
        check_log(self._log.read_text(errors="replace"), set())

    async def note_counters(self, member: Member) -> None:
        """A router's end with it. Those of workers are in the views."""
        if member in self.routers and (pid := member.process.pid) and (page := await self._get(member, "/metrics")):
            found = re.findall(r"^baton_(failovers|resumed_streams)_total (\S+)", await page.text(), re.MULTILINE)
            self._counters[pid] = {name: float(value) for name, value in found}

    def counters(self) -> Counter[str]:
        return sum((Counter({name: int(each[name]) for name in each}) for each in self._counters.values()), Counter())

    async def watch(self, router: Baton) -> None:
        while True:
            if response := await self._get(router, "/server_info"):
                info = await response.json()
                self._views[router], self._labels[router] = info["workers"], info["weight_version"]
                self._counters |= {rank["pid"]: rank["counters"] for rank in info["workers"]}
            else:
                self._views.pop(router, None)
            await asyncio.sleep(_POLL_SECONDS)

    def forget(self, member: Member) -> None:
        """A frozen router's view would grow stale."""
        self._views = {router: ranks for router, ranks in self._views.items() if router is not member}

    async def _get(self, server: Baton, path: str) -> aiohttp.ClientResponse | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            response = await self.session.get(server.url + path, timeout=_ANSWER, raise_for_status=True)
            await response.read()
            return response
        return None

    async def _pause(self, deadline: float, what: str) -> None:
        for each in self.programs:
            each.check()
        if time.monotonic() > deadline:
            views = {router.name: ranks for router, ranks in self._views.items()}
            raise Fault(f"waited {PATIENCE_SECONDS} s in vain for {what}; the routers see {views}")
        await asyncio.sleep(_POLL_SECONDS / 2)


@asynccontextmanager
async def running_fleet(model: Path, log: Path) -> AsyncIterator[Fleet]:
    """Two routers, three workers, three members of etcd and a store; and a plain engine that nothing disturbs."""
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        etcd = stack.enter_context(EtcdCluster(3))
        fleet = Fleet(model, log, folder, etcd, await stack.enter_async_context(aiohttp.ClientSession()))
        for each in fleet.programs:
            stack.callback(each.signal, signal.SIGKILL)
            each.start()
        for router in fleet.routers:
            stack.callback(asyncio.create_task(fleet.watch(router)).cancel)
        await fleet.until_whole()
        await fleet.until_it_serves(fleet.reference)
        yield fleet
