"""Starts the servers that a benchmark compares, and streams from them."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

LAUNCH_SECONDS = 600


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    seconds_to_ready: float

    def counter(self, name: str) -> float:
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", trust_env=False).text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def baton(model: str, *flags: str) -> list[str]:
    return [sys.executable, "-P", "-m", "server.cli", "serve", "--model-path", model, *flags]


@contextmanager
def serving(command: Sequence[str]) -> Iterator[Server]:
    """Runs a command that takes --port and answers /health."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.TemporaryFile("w+") as log, httpx.Client(trust_env=False) as http:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _healthy(http, url):
                if process.poll() is not None or time.monotonic() - started > LAUNCH_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield Server(url, process.pid, time.monotonic() - started)
        finally:
            process.terminate()
            process.wait(60)


def _healthy(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/health").status_code == 200
    except httpx.TransportError:
        return False


@dataclass(frozen=True)
class Timing:
    sent: float
    first: float
    last: float
    tokens: int
    text: str


async def stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    """One streamed completion. Tokens are counted by the server's usage, since a chunk may hold several."""
    sent, arrivals, events = time.perf_counter(), [], []
    async with session.post(url, json={**body, "stream": True, "stream_options": {"include_usage": True}}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                events.append(line[6:])
    chunks = [json.loads(event) for event in events]
    # A chat's first chunk may only name the role, before any token exists.
    pieces = [
        (arrival, choice.get("text", choice.get("delta", {}).get("content")))
        for arrival, chunk in zip(arrivals, chunks, strict=True)
        for choice in chunk["choices"]
        if "text" in choice or choice["delta"].get("content")
    ]
    text = "".join(piece for _, piece in pieces)
    return Timing(sent, pieces[0][0], pieces[-1][0], chunks[-1]["usage"]["completion_tokens"], text)
