"""Real routers in front of mock workers, and clients that cost less than a router does."""

import asyncio
import json
import multiprocessing
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any

import psutil

from baton.sim.mock_worker import MockWorker
from benchmarks.servers import BATON, Server, cpu_seconds, serving_all, wait_for
from disagg.sockets.folder import socket_folder
from engine.settings import Settings

CALLERS, CALL_STEP = 128, 0.002


@contextmanager
def mock_fleet(
    model: str, slots: int, step_seconds: float, *flags: str, quorum: int = 0, routers: int = 1, workers: int = 1
) -> Iterator[list[Server]]:
    """Gives the routers, each with all its threads on one core."""
    with ExitStack() as stack:
        folder = stack.enter_context(socket_folder())
        endpoints = [f"ipc://{folder}/router{index}" for index in range(routers)]
        commands = ([*BATON, "router", "--model-path", model, *flags, "--worker-endpoint", each] for each in endpoints)
        servers = stack.enter_context(serving_all(*commands))
        for server, core in zip(servers, cycle(sorted(os.sched_getaffinity(0), reverse=True)), strict=False):
            for thread in psutil.Process(server.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        settings = Settings.of(model_path=model, router=",".join(endpoints), max_running_requests=slots)
        for _ in range(workers):
            (
                worker := multiprocessing.Process(target=_mock, args=(settings, step_seconds, quorum), daemon=True)
            ).start()
            stack.callback(worker.kill)
        wait_for(lambda: all(len(each.workers(state="ready")) == workers for each in servers), "a worker did not join")
        yield servers


def _mock(settings: Settings, step_seconds: float, quorum: int) -> None:
    MockWorker(settings, step_seconds, quorum).run()


class Caller(asyncio.Protocol):
    """Repeats one request on one connection, for as long as that is open."""

    def __init__(self, request: bytes, outcomes: Counter[bool]) -> None:
        self._request, self._outcomes, self._reply = request, outcomes, b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self._reply = reply = self._reply + data
        if reply.endswith((b"}}", b"\r\n0\r\n\r\n")):  # of an object, or of a stream
            self._outcomes[b'"finish_reason":"length"' in reply] += 1
            self._reply = b""
            self._transport.write(self._request)


async def calling(servers: list[Server], path: str, body: dict[str, Any], seconds: float) -> tuple[float, float]:
    """Requests a second, and for each CPU second of a router."""
    text, outcomes, loop = json.dumps(body), Counter[bool](), asyncio.get_running_loop()
    request = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
    ports = [int(server.url.rpartition(":")[2]) for server in servers] * (CALLERS // len(servers))
    links = [await loop.create_connection(lambda: Caller(request, outcomes), "127.0.0.1", port) for port in ports]

    async def totals_after(wait: float) -> tuple[float, float, float]:
        await asyncio.sleep(wait)
        return outcomes[True], time.perf_counter(), sum(cpu_seconds(server.pid) for server in servers)

    before, after = await totals_after(seconds / 10), await totals_after(seconds)
    for transport, _ in links:
        transport.abort()
    count, elapsed, cpu = (end - start for start, end in zip(before, after, strict=True))
    if outcomes[False]:
        raise SystemExit(f"{outcomes[False]} of {outcomes.total()} requests to {path} failed")
    if not count:
        raise SystemExit(f"no request to {path} ended within {seconds:g} s; give more --seconds")
    return count / elapsed, count / cpu
