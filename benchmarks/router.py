"""The router alone, in front of a mock worker: tokens and requests a second, /health under 1,000 streams, and overload.

python -m benchmarks.router
"""

import asyncio
import json
import re
import time
from collections import Counter
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop

from baton.launch.network import raise_file_limit
from benchmarks.mock_fleet import CALL_STEP, CALLERS, calling, mock_fleet
from benchmarks.rounds import header, row
from benchmarks.servers import Server, cpu_seconds, parser_for

CHAT = {"messages": [{"role": "user", "content": "Tell me a long story."}], "ignore_eos": True}
SHORT: dict[str, tuple[str, dict[str, Any]]] = {
    "chat, 1 token": ("/v1/chat/completions", CHAT | {"max_tokens": 1}),
    "chat, 8 tokens streamed": ("/v1/chat/completions", CHAT | {"max_tokens": 8, "stream": True}),
    "completion of 8 ids, 1 token": ("/v1/completions", {"prompt": list(range(100, 108)), "max_tokens": 1}),
}
OVERLOAD_SLOTS, OVERLOAD_TOKENS, OVERLOAD_STEP, OVERLOAD_QUEUE = 16, 16, 0.01, 256


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="For each load; overload takes six times as long.")
    parser.add_argument("--only", choices=["streaming", "requests", "overload"])
    flags = parser.parse_args()
    raise_file_limit()
    if flags.only in (None, "streaming"):
        rates = "Offered tok/s", "Streamed tok/s", "Tokens per CPU second", "Tokens per event"
        header("Streams", *rates, "/health median, 99th percentile, worst")
        for streams, step in ((256, 0.0128), (256, 0.004), (1000, 0.05)):
            with mock_fleet(flags.model_path, streams, step, quorum=streams) as (server,):
                figures = uvloop.run(streaming(server, streams, round(flags.seconds / step)))
                row(f"{streams:,}", f"{streams / step:,.0f}", *figures)
    if flags.only in (None, "requests"):
        header("Request", "Requests a second", "For each CPU second of the router")
        with mock_fleet(flags.model_path, CALLERS, CALL_STEP) as servers:
            for name, (path, body) in SHORT.items():
                row(name, *(f"{each:,.0f}" for each in uvloop.run(calling(servers, path, body, flags.seconds))))
    if flags.only in (None, "overload"):
        limit = ("--max-queued-requests", str(OVERLOAD_QUEUE))
        with mock_fleet(flags.model_path, OVERLOAD_SLOTS, OVERLOAD_STEP, *limit, quorum=OVERLOAD_SLOTS) as (server,):
            uvloop.run(overload(server, 6 * flags.seconds))


class Reader(asyncio.Protocol):
    """Counts a stream's events. An HTTP library would cost more than the router does."""

    def __init__(self, request: bytes) -> None:
        self.events = 0
        self.tail = b""
        self.ended = asyncio.get_running_loop().create_future()
        self._request = request

    def connection_made(self, transport: Any) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        self.events += data.count(b"data: {")
        self.tail = self.tail[-1000:] + data

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set_result(None)


async def streaming(server: Server, streams: int, tokens: int) -> list[str]:
    body = json.dumps(CHAT | {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}})
    request = f"POST /v1/chat/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    loop, port = asyncio.get_running_loop(), int(server.url.rpartition(":")[2])
    cpu_before = cpu_seconds(server.pid)  # opening the streams counts too
    readers = [Reader(request.encode()) for _ in range(streams)]
    unconnected = iter(readers)
    await asyncio.gather(*(loop.create_connection(lambda: next(unconnected), "127.0.0.1", port) for _ in readers))
    while not any(reader.events or reader.ended.done() for reader in readers):
        await asyncio.sleep(0.01)
    began, waits = time.perf_counter(), []
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True), raise_for_status=True
    ) as session:
        while not any(reader.ended.done() for reader in readers):  # on a new connection each time, as a probe asks
            sent = time.perf_counter()
            async with session.get(f"{server.url}/health"):
                waits.append(1000 * (time.perf_counter() - sent))
            await asyncio.sleep(0.037)  # out of step with the worker
    await asyncio.wait([reader.ended for reader in readers])
    seconds, cpu = time.perf_counter() - began, cpu_seconds(server.pid) - cpu_before
    total = sum(int(count) for reader in readers for count in re.findall(rb'"completion_tokens":(\d+)', reader.tail))
    if total != streams * tokens:
        raise SystemExit(f"{total} of {streams * tokens} tokens arrived")
    waits.sort()
    health = f"{median(waits):.0f}, {waits[int(0.99 * len(waits))]:.0f}, {waits[-1]:.0f} ms"
    per_event = total / sum(reader.events for reader in readers)
    return [f"{total / seconds:,.0f}", f"{total / cpu:,.0f}", f"{per_event:.2f}", health]


async def overload(server: Server, seconds: float) -> None:
    """Requests arrive on a schedule, whatever becomes of the earlier ones."""
    rate = 10 * OVERLOAD_SLOTS / (OVERLOAD_TOKENS * OVERLOAD_STEP)
    process, outcomes, memory, refusals = psutil.Process(server.pid), Counter[str](), list[int](), []

    async def ask(session: aiohttp.ClientSession) -> None:
        sent, body = time.perf_counter(), CHAT | {"max_tokens": OVERLOAD_TOKENS}
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            reply = await response.json()
        if response.status == 429:
            outcomes["refused"] += 1
            refusals.append(1000 * (time.perf_counter() - sent))
        else:
            outcomes["whole" if reply.get("usage", {}).get("completion_tokens") == OVERLOAD_TOKENS else "lost"] += 1

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        asyncio.TaskGroup() as tasks,
    ):
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            for _ in range(int(elapsed * rate) - count):
                if count - outcomes.total() < 4 * OVERLOAD_QUEUE:
                    tasks.create_task(ask(session))
                else:
                    outcomes["unsent"] += 1
                count += 1
            if elapsed >= len(memory) * seconds / 6:
                memory.append(process.memory_info().rss)
            await asyncio.sleep(0.005)
        memory.append(process.memory_info().rss)
    print(f"\nOverload: {rate:,.0f} requests a second for {seconds:g} s, ten times what the worker serves")
    print(f"  {outcomes['whole']:,} whole replies, {outcomes['lost']} lost, {len(refusals):,} refused with 429")
    print(f"  {outcomes['unsent']:,} not sent, because {4 * OVERLOAD_QUEUE:,} were unanswered")
    print(f"  median time to a 429: {median(refusals):.1f} ms")
    print(f"  router's memory, every {seconds / 6:g} s: {', '.join(f'{each / 2**20:.1f}' for each in memory)} MiB")


if __name__ == "__main__":
    main()
