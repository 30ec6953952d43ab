"""Kills a worker and then the router in the middle of a stream, and shows that the reply is unchanged.

python -m examples.demo [MODEL]
"""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import Any

import aiohttp

from examples.reconnect import events

TOKENS, FAILOVER_SECONDS = 240, 60
REQUEST = {
    "messages": [{"role": "user", "content": "Tell me a story about a relay race."}],
    "min_tokens": TOKENS,
    "max_tokens": TOKENS,
    "temperature": 0.7,
    "seed": 1,
    "logprobs": True,
}
Reply = list[tuple[str, float]]  # each token, and its logprob


class Fleet:
    """A router and two workers, each a process of its own."""

    def __init__(self, model: str, session: aiohttp.ClientSession, cleanup: ExitStack) -> None:
        self._model, self._session, self._cleanup = model, session, cleanup
        self._folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._url, self._endpoint = f"http://127.0.0.1:{self._port}", f"ipc://{self._folder}/router"
        self._router = self._start_router()
        flags = "--router", self._endpoint, "--workers-per-host", "2", "--max-total-tokens", "4096"
        self._workers = {worker.pid: worker for worker in (self._start("worker", *flags) for _ in range(2))}

    async def until_ready(self) -> None:
        while [rank["state"] for rank in await self._ranks()] != ["ready", "ready"]:
            if any(process.poll() is not None for process in (self._router, *self._workers.values())):
                sys.exit("The fleet did not start.")
            await asyncio.sleep(0.2)

    async def kill_busy_worker(self) -> None:
        busy = [rank["pid"] for rank in await self._ranks() if rank["running"]]
        if not busy:
            sys.exit("The reply ended before its worker could be killed.")
        self._workers[busy[0]].kill()
        print(f"\n[kill -9 {busy[0]}: the worker that is writing this reply]")
        deadline = time.monotonic() + FAILOVER_SECONDS
        while not await self.has_counted("failovers"):  # a worker's report of what it runs may be out of date
            if time.monotonic() > deadline:
                sys.exit("The reply did not move to the other worker.")
            await asyncio.sleep(0.02)

    def kill_and_replace_router(self) -> None:
        self._router.kill()
        self._router.wait()
        print(f"\n[kill -9 {self._router.pid}: the router. The client asks a new one for the rest.]")
        self._router = self._start_router()

    async def reply(self, disturbed: bool) -> Reply:
        reply: Reply = []
        async for event in events(self._session, [self._url], "/v1/chat/completions", REQUEST):
            if "error" in event:
                sys.exit(event["error"]["message"])
            (choice,), before = event["choices"], len(reply)
            reply += [(each["token"], each["logprob"]) for each in (choice["logprobs"] or {}).get("content", ())]
            if disturbed:
                print(choice["delta"].get("content") or "", end="", flush=True)
                if before < TOKENS // 4 <= len(reply):
                    await self.kill_busy_worker()
                if before < TOKENS // 2 <= len(reply):
                    self.kill_and_replace_router()
        return reply

    async def has_counted(self, event: str) -> bool:
        async with self._session.get(f"{self._url}/metrics") as answer:
            return f"\nbaton_{event}_total 1" in await answer.text()

    async def _ranks(self) -> list[dict[str, Any]]:
        with suppress(aiohttp.ClientError):
            async with self._session.get(f"{self._url}/server_info", raise_for_status=True) as answer:
                return (await answer.json())["workers"]
        return []

    def _start_router(self) -> subprocess.Popen[bytes]:
        state = "--state-store", f"file://{self._folder}/state", "--weights-dir", f"{self._folder}/weights"
        return self._start("router", "--port", str(self._port), "--worker-endpoint", self._endpoint, *state)

    def _start(self, command: str, *flags: str) -> subprocess.Popen[bytes]:
        words = [sys.executable, "-m", "baton", command, self._model, "--log-level", "error", *flags]
        # The shell may hold a real fleet's settings, such as a key that this client would lack.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
        process = self._cleanup.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL, env=variables))
        self._cleanup.callback(process.kill)
        return process


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    async with aiohttp.ClientSession() as session:
        with ExitStack() as cleanup:
            print(f"Starting a router and two workers for {model}.", flush=True)
            fleet = Fleet(model, session, cleanup)
            await fleet.until_ready()
            print("Asking once with nothing going wrong, and then again:\n", flush=True)
            calm, disturbed = await fleet.reply(disturbed=False), await fleet.reply(disturbed=True)
            if not await fleet.has_counted("resumed_streams"):
                sys.exit("The reply ended before its router could be killed.")
    if calm != disturbed:
        sys.exit("\n\nThe two replies differ.")
    print(f"\n\nAll {len(calm)} tokens and their logprobs are the same in both replies, bit for bit.")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
