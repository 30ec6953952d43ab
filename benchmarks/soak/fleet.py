"""An operator's hands on a fleet: routers and workers with etcd and a KV store, or one `baton serve`."""

import os
import random
import re
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar
from unittest.mock import patch

import httpx
import psutil

from benchmarks.replicated.members import Baton, Store
from benchmarks.servers import STOP_SECONDS
from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import Json
from tests.etcd import EtcdCluster, free_ports

T = TypeVar("T")

PATIENCE_SECONDS = 240  # for any one answer or event
_OWN_SERIES = re.compile(r'^baton_(failovers_total|open_requests|http_responses_total{.*status="0".*}) (\S+)', re.M)


def connect(url: str = "") -> httpx.Client:
    """No connection outlives its request, so those of a fleet at rest are its own."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, limits=limits, trust_env=False)


class Node(Baton):
    """One `baton` command, with the folders that it would have on a host of its own."""

    def __init__(self, name: str, folder: Path, command: str, *flags: object) -> None:
        self.log, self.weights, self.temporary = (folder / f"{name}.{each}" for each in ("log", "weights", "tmp"))
        self.temporary.mkdir()
        port = 0 if command == "worker" else free_ports(1)[0]
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(command, name, [command, *flags, "--port", port, "--weights-dir", self.weights], self.log)

    def start(self, *packages: str) -> None:
        with patch.dict(os.environ, TMPDIR=str(self.temporary), XDG_STATE_HOME=str(self.log.parent)):
            super().start(*packages)

    def processes(self) -> list[psutil.Process]:
        """Those that write to its log, and so also any that an earlier run of it left behind."""
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.NoSuchProcess):
                if os.readlink(f"/proc/{pid}/fd/2") == str(self.log):
                    found.append(psutil.Process(pid))
        return found


class Fleet:
    def __init__(
        self,
        routers: list[Node],
        workers: Sequence[Node] = (),
        etcd: EtcdCluster | None = None,
        store: Store | None = None,
    ) -> None:
        """`baton serve` is a router that restarts its own workers."""
        self.routers, self.nodes, self.etcd, self.store = routers, [*routers, *workers], etcd, store
        self.http = connect()
        self._up = list(routers)
        self._ending = Lock()  # a call that races a kill must not take it for a crash
        self._signalled: set[int] = set()  # workers' pids
        self._counters: dict[int, Json] = {}  # by pid, so that the dead count too

    def ranks(self, router: Node | None = None, **wanted: object) -> list[Json]:
        """The entries of /server_info that have these values: at one router, or at each that is up."""
        ranks = []
        for each in [router] if router else self._up:
            with suppress(httpx.HTTPError):  # it is starting, or has just been killed
                ranks += self.info(each)["workers"]
        self._counters |= {rank["pid"]: rank["counters"] for rank in ranks if rank["leads"]}
        return [rank for rank in ranks if wanted.items() <= rank.items()]

    def info(self, router: Node) -> Json:
        return self.http.get(f"{router.url}/server_info").raise_for_status().json()

    def workers(self, router: Node, **wanted: object) -> set[int]:
        """The pids of those that it has in service."""
        return {rank["worker_pid"] for rank in self.ranks(router, state="ready", **wanted)}

    @property
    def is_whole(self) -> bool:
        started = {each.process.pid for each in self.nodes[len(self.routers) :]}
        return all(self.workers(router) >= started and self.answers(router, "/health") for router in self.routers)

    def metrics(self, router: Node) -> Counter[str]:
        own = Counter[str]()
        for name, value in _OWN_SERIES.findall(self.http.get(f"{router.url}/metrics").text):
            own[name.partition("{")[0]] += int(float(value))
        self._counters[router.process.pid] = own
        return own

    def counters(self) -> Counter[str]:
        """Of every rank and router that there has been, as last seen."""
        for router in self._up:
            self.metrics(router)
            self.ranks(router)
        return sum((Counter({name: int(each[name]) for name in each}) for each in self._counters.values()), Counter())

    def any_router(self) -> Node:
        return random.choice(self._up)

    def call(self, route: str, router: Node | None = None, **options: Any) -> None:
        """A call that names no router may be repeated at any, as the docs advise after a 503."""
        deadline, answer = time.monotonic() + PATIENCE_SECONDS, ""
        while time.monotonic() < deadline:
            asked = router or self.any_router()
            try:
                response = self.http.post(asked.url + route, **options or {"json": {}})
            except httpx.HTTPError as error:
                answer, may_repeat = repr(error), asked not in self._up
            else:
                if response.status_code == 200:
                    return
                answer, may_repeat = response.text, response.status_code == 503
            if router or not may_repeat:
                break
            time.sleep(0.1)
        raise Fault(f"{route} {options.get('json', '')} failed: {answer}")

    def end(self, rank: Json, number: signal.Signals, pid: str) -> None:
        """`pid` is "pid" or "worker_pid", the parent of a worker's ranks. The worker is started again."""
        self._signalled.add(rank["worker_pid"])
        with self._ending:
            os.kill(rank[pid], number)
            for node in self.nodes:
                if node.process.pid == rank["worker_pid"]:
                    if (code := node.process.wait(STOP_SECONDS)) and number == signal.SIGTERM:
                        raise Fault(f"{node.name} answered SIGTERM with exit code {code}")
                    node.start()

    def check(self) -> None:
        """Raises Fault if a process has ended by itself."""
        with self._ending:
            for node in self.nodes:
                node.check()

    @contextmanager
    def without(self, router: Node) -> Iterator[None]:
        """It is killed and started again, and the block must wait until it is back."""
        self.metrics(router)
        self._up = [each for each in self._up if each is not router]
        router.signal(signal.SIGKILL)
        router.start()
        yield
        self._up = list(self.routers)

    def check_log(self) -> None:
        check_log("".join(node.log.read_text(errors="replace") for node in self.nodes), self._signalled)

    def answers(self, router: Node, route: str) -> bool:
        with suppress(httpx.ConnectError):
            return self.http.get(router.url + route).is_success
        return False


def check_log(log: str, signalled: set[int]) -> None:
    """A failover hides a crash from the clients, so crashes are looked for here."""
    for line in re.finditer(r"worker \(pid (\d+)\) ended.*", log):
        if int(line[1]) not in signalled:
            raise Fault(f"a worker ended by itself: {line[0]}")
    if (start := log.find("Traceback (most recent call last)")) >= 0:
        raise Fault(f"the fleet logged an exception:\n{log[max(0, start - 200) : start + 4000]}")


def wait(condition: Callable[[], T], what: Callable[[], str], on_poll: Callable[[], object]) -> T:
    """`on_poll` may end the wait, by raising."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Fault(f"waited {PATIENCE_SECONDS} s in vain for {what()}")
        on_poll()
        time.sleep(0.1)
    on_poll()
    return result
