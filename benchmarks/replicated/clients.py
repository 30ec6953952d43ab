"""Clients that stream on every route, go on at another router when theirs fails, and check all that they read."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from benchmarks.replicated.fleet import PATIENCE_SECONDS, WORKER_TIMEOUT, Fleet
from benchmarks.replicated.transcript import Transcript
from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import CHAT, COMPLETIONS, GENERATE, Json
from examples.reconnect import events

SILENCE_SECONDS = 2 * WORKER_TIMEOUT  # so a frozen worker is the router's to notice
_REQUESTS = 60  # different ones, so that the plain engine has little to do
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"
_WORDS = "the a one sea rain north stone train letter café 雪".split()  # noqa: SIM905


@dataclass
class _Stream:
    router: str = ""  # the URL that is answering it
    has_begun: bool = False


class Clients:
    def __init__(self, fleet: Fleet, new_tokens: int, seed: int) -> None:
        self.totals = Counter[str]()
        self._fleet, self._new_tokens, self._seed = fleet, new_tokens, seed
        self._streams: dict[object, _Stream] = {}  # by task
        self._undisturbed: dict[str, Transcript] = {}
        self._is_over = False

    def midway(self, router: str = "") -> int:
        """The streams that have given an event and not their last: at the router of this URL, or at any."""
        return sum(each.has_begun and router in ("", each.router) for each in self._streams.values())

    @asynccontextmanager
    async def running(self, count: int) -> AsyncIterator[None]:
        """Leaving it waits for the open streams. A client's Fault cancels the block."""
        hooks = aiohttp.TraceConfig()
        hooks.on_request_end.append(self._note_answer)
        try:
            async with aiohttp.ClientSession(trace_configs=[hooks]) as session, asyncio.TaskGroup() as tasks:
                for number in range(count):
                    tasks.create_task(self._run(session, random.Random(f"{self._seed} {number}")))
                yield
                self._is_over = True
        except* Fault as faults:
            raise faults.exceptions[0] from None

    async def _run(self, session: aiohttp.ClientSession, rng: random.Random) -> None:
        while not self._is_over:
            route, body = _request(random.Random(f"{self._seed} {rng.randrange(_REQUESTS)}"), self._new_tokens)
            sent = dict(body)
            if route in (CHAT, COMPLETIONS, GENERATE) and rng.random() < 0.5:
                sent["cache_salt"] = str(rng.random())  # so that its prompt goes to the prefill worker, and the store
            if has_no_seed := route == CHAT and rng.random() < 0.1:
                del sent["seed"]
            try:
                said = await self._read(session, rng.sample([each.url for each in self._fleet.routers], 2), route, sent)
                said.check(
                    await self._expected(route, body | {"seed": said.seed} if has_no_seed else body, has_no_seed)
                )
            except (Fault, RuntimeError, aiohttp.ClientError, TimeoutError) as error:
                what = error if isinstance(error, Fault) else f"a stream was lost: {error!r}"
                raise Fault(f"{what}\nThe request was {route} {json.dumps(sent)}") from None
            self.totals.update(["exact streams", f"exact streams, {route}"] + ["exact streams, no seed"] * has_no_seed)

    async def _read(self, session: aiohttp.ClientSession, urls: list[str], route: str, body: Json) -> Transcript:
        said, stream = Transcript(), _Stream()
        self._streams[asyncio.current_task()] = stream
        async for event in events(session, urls, route, body, SILENCE_SECONDS, PATIENCE_SECONDS):
            stream.has_begun = True
            said.add(event)
        del self._streams[asyncio.current_task()]
        return said

    async def _expected(self, route: str, body: Json, is_unique: bool) -> Transcript:
        if not (said := self._undisturbed.get(key := json.dumps([route, body]))):
            fleet, said = self._fleet, Transcript()
            async for event in events(fleet.session, [fleet.reference.url], route, body, PATIENCE_SECONDS, 0):
                said.add(event)
            if not is_unique:
                self._undisturbed[key] = said
        return said

    async def _note_answer(self, session: object, context: Any, answer: aiohttp.TraceRequestEndParams) -> None:
        if answer.response.status == 200:
            stream = self._streams[asyncio.current_task()]
            stream.router = str(answer.url.origin())
            if "Last-Event-ID" in answer.headers:
                self.totals.update(["reconnections by Last-Event-ID", f"reconnections, {answer.url.path}"])


def _request(rng: random.Random, new_tokens: int) -> tuple[str, Json]:
    text, limit, seed = (
        " ".join(rng.choices(_WORDS, k=rng.randint(10, 60))),
        rng.randint(new_tokens // 2, new_tokens),
        rng.randrange(1 << 31),
    )
    messages, sampling = [{"role": "user", "content": text}], {"temperature": 0.8, "top_k": 20, "ignore_eos": True}
    openai: Json = sampling | {"seed": seed, "max_tokens": limit, "n": rng.choice([1, 1, 2]), "return_token_ids": True}
    openai |= {"stream_options": {"include_usage": True}}
    native = sampling | {"sampling_seed": seed, "max_new_tokens": limit}
    bodies: dict[str, Json] = {
        CHAT: openai | {"messages": messages, "logprobs": True},
        COMPLETIONS: openai | {"prompt": text, "logprobs": 0},
        GENERATE: {"text": text, "sampling_params": native, "return_logprob": True},
        _RESPONSES: {"input": text, "max_output_tokens": limit, "temperature": 0},
        _MESSAGES: {"messages": messages, "max_tokens": limit, "temperature": 0},
    }
    return rng.choice(list(bodies.items()))
