"""Timed streams, for a benchmark that cannot go on if one fails."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp

from baton.bench import client
from baton.bench.load.results import Result
from baton.bench.reply import Reply
from benchmarks.servers import Server

Body = dict[str, Any]  # of a chat if it has `messages`, and otherwise of a completion

GREEDY = {"temperature": 0, "ignore_eos": True}
_SETTLED_BURSTS = 10


class Timing(NamedTuple):
    sent: float
    tokens: int
    text: str
    bursts: list[tuple[float, int]]  # when tokens came, and how many

    @property
    def first(self) -> float:
        return self.bursts[0][0]

    @property
    def last(self) -> float:
        return self.bursts[-1][0]

    @property
    def decode_speed(self) -> float:
        """Tokens a second after the first."""
        return (self.tokens - 1) / (self.last - self.first)


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return rng.choices(range(1000, 40000), k=length)


def user_says(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def elapsed(timings: Sequence[Timing]) -> float:
    return max(each.last for each in timings) - min(each.sent for each in timings)


def throughput(timings: Sequence[Timing]) -> float:
    return sum(each.tokens for each in timings) / elapsed(timings)


async def stream(session: aiohttp.ClientSession, server: Server, body: Body, reply: Reply | None = None) -> Timing:
    url = f"{server.url}/v1/{'chat/' * ('messages' in body)}completions"
    reply = await client.stream(session, url, body, reply)
    if (result := reply.result).error:
        raise RuntimeError(f"{url}: {result.error}: {reply.detail}")
    if body.get("ignore_eos") and result.output_tokens != body["max_tokens"]:
        raise RuntimeError(f"{url} gave {result.output_tokens} tokens of {body['max_tokens']}")
    bursts = list(zip(result.times, result.counts, strict=True))
    return Timing(result.sent, result.output_tokens, reply.text, bursts)


def stream_all(server: Server, bodies: Sequence[Body]) -> list[Timing]:
    async def at_once() -> list[Timing]:
        async with client.open_session() as session:
            return await asyncio.gather(*(stream(session, server, body) for body in bodies))

    return asyncio.run(at_once())


@asynccontextmanager
async def beside(session: aiohttp.ClientSession, server: Server, bodies: Sequence[Body]) -> AsyncIterator[list[Result]]:
    """Streams that run throughout the block. Their results grow meanwhile."""
    replies = list(map(client.start_reply, bodies))
    tasks = [asyncio.create_task(stream(session, server, *each)) for each in zip(bodies, replies, strict=True)]

    def check() -> None:
        if ended := [task.result() for task in tasks if task.done()]:
            raise RuntimeError(f"a stream of {ended[0].tokens} tokens ended too early")

    try:
        while min(len(each.result.times) for each in replies) < _SETTLED_BURSTS:
            await asyncio.sleep(0.02)
            check()
        yield [each.result for each in replies]
        check()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
