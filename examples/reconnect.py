"""Streams a chat reply that outlives its router: python examples/reconnect.py URL[,URL...] [QUESTION]"""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

BROKEN = aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, aiohttp.ClientResponseError, TimeoutError


async def events(
    session: aiohttp.ClientSession,
    urls: list[str],
    path: str,
    body: dict[str, Any],
    silence: float = 30.0,
    patience: float = 120.0,
) -> AsyncIterator[dict[str, Any]]:
    """Each event of any streaming route, once, whichever routers fail meanwhile.

    It leaves a router that sends nothing for `silence` seconds, and gives up when none has for `patience` seconds.
    """
    headers: dict[str, str] = {}
    heard = time.monotonic()
    timeout = aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence)
    for url in itertools.cycle(url.rstrip("/") for url in urls):
        try:
            async with session.post(url + path, json=body | {"stream": True}, headers=headers, timeout=timeout) as got:
                if 400 <= got.status < 500 and got.status != 429:  # no router would take it
                    raise RuntimeError(await got.text())
                got.raise_for_status()
                rest = b""  # an event counts only once it is whole
                async for data in got.content.iter_any():
                    heard = time.monotonic()
                    *frames, rest = (rest + data).split(b"\n\n")
                    for frame in frames:
                        fields = dict(line.split(": ", 1) for line in frame.decode().split("\n"))
                        if "id" not in fields:
                            raise RuntimeError(f"{url} sends no event ids: start it without --disable-event-ids")
                        headers = {"Last-Event-ID": fields["id"]}
                        if fields["data"] == "[DONE]":
                            return
                        yield json.loads(fields["data"])
                return
        except BROKEN:
            if time.monotonic() - heard > patience:
                raise
            await asyncio.sleep(0.1)


async def main(urls: str, question: str = "Tell me a story.") -> None:
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 256}
    async with aiohttp.ClientSession() as session:
        async for event in events(session, urls.split(","), "/v1/chat/completions", body):
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            print(event["choices"][0]["delta"]["content"], end="", flush=True)
    print()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
