"""The processes of a fleet, each of which can be killed, started again, frozen and thawed."""

import asyncio
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.servers import STOP_SECONDS
from benchmarks.soak.fault import Fault
from disagg.workers.topology import ENGINE_MODULES
from tests.etcd import EtcdCluster
from tests.fleet import run_command
from tests.processes import Forked
from tests.services import program

_PRELOAD = ["baton.cli.serve", "baton.cli.router", "baton.cli.worker", "baton.launch.frontend", *ENGINE_MODULES]
_ANSWER = aiohttp.ClientTimeout(total=2)


class Member:
    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name

    def start(self) -> None:
        """It does not wait."""
        raise NotImplementedError

    def signal(self, number: signal.Signals) -> None:
        """SIGKILL waits for the end."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises Fault if it has ended by itself."""


class Program(Member):
    def __init__(self, kind: str, name: str, words: Sequence[object], log: Path) -> None:
        super().__init__(kind, name)
        self.process: Any = None  # None while it is meant to be down
        self._words, self._log = list(map(str, words)), log

    def start(self) -> None:
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._words, stdout=log, stderr=log)

    def signal(self, number: signal.Signals) -> None:
        if process := self.process:
            if number in (signal.SIGKILL, signal.SIGTERM):
                self.process = None
            process.send_signal(number)
            if not self.process and (code := process.wait(STOP_SECONDS)) and number == signal.SIGTERM:
                raise Fault(f"{self.name} answered SIGTERM with exit code {code}")

    def check(self) -> None:
        if self.process and (code := self.process.poll()) is not None:
            raise Fault(f"{self.name} ended by itself, with code {code}")


class Baton(Program):
    url = ""  # if it serves HTTP

    def start(self, *packages: str) -> None:
        """Forked from one import of torch. It finds what is installed in the folders `packages` first."""
        self.process = Forked("baton", f"{__name__}:_be_baton", packages, str(self._log), self._words, preload=_PRELOAD)


def _be_baton(packages: list[str], log: str, words: list[str]) -> int:
    sys.path[:0] = packages
    return run_command(log, {}, words)


class Store(Program):
    """It keeps nothing on disk, so a kill empties it."""

    def __init__(self, port: int, log: Path) -> None:
        words = [program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", log.parent]
        super().__init__("KV store", "the KV store", [*words, "--loglevel", "warning"], log)
        self.url, self._port = f"redis://127.0.0.1:{port}", port

    async def answers(self) -> bool:
        with suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            try:
                writer.write(b"PING\r\n")
                return await asyncio.wait_for(reader.readline(), _ANSWER.total) == b"+PONG\r\n"
            finally:
                writer.close()
        return False


class EtcdMember(Member):
    def __init__(self, cluster: EtcdCluster, index: int) -> None:
        super().__init__("etcd member", f"etcd member {index}")
        self._cluster, self._index = cluster, index

    def start(self) -> None:
        self._cluster.start(self._index)

    def signal(self, number: signal.Signals) -> None:
        cluster = self._cluster
        {signal.SIGKILL: cluster.kill, signal.SIGSTOP: cluster.freeze, signal.SIGCONT: cluster.thaw}[number](
            self._index
        )

    async def answers(self, session: aiohttp.ClientSession) -> bool:
        """With a quorum behind it."""
        url = f"http://{self._cluster.hosts[self._index]}/v3/kv/range"
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post(url, json={"key": "AA=="}, timeout=_ANSWER) as response:
                return response.status == 200
        return False
