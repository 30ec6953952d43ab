"""Sends a load to a server, each request at its time."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import aiohttp

from baton.bench.client import start_reply, stream
from baton.bench.load.request import Pacer, Piece, Request
from baton.bench.load.results import Result
from baton.bench.prompts import Dialect, Form, History
from baton.bench.reply import Reply
from engine.errors import LaunchError

_WARM_UP = Request(0, 0, 0.0, (Piece("warm-up", 16),), 4)
_REFUSALS = ("HTTP 400", "HTTP 422")
_HINTS = {
    "HTTP 401": "give the server's key with --api-key or --api-key-file",
    "HTTP 404": "check --base-url and --model, or try --prompts chat",
}
_LATE_SECONDS = 0.1


async def warm_up(
    session: aiohttp.ClientSession, base_url: str, wanted: Dialect, forms: Sequence[Form]
) -> tuple[Dialect, list[str]]:
    """Sends a short request until one works. Gives the dialect of that one, and what was wrong with the others."""
    problems = []
    for dialect in (replace(wanted, form=form, extended=extended) for extended in (True, False) for form in forms):
        body = dialect.body(dialect.prompt(_WARM_UP, fresh_salt()), _WARM_UP.output_tokens)
        reply = await stream(session, base_url + dialect.path, body)
        if (reason := reply.result.error) is not None:
            problems.append(f"{reason}: {shown_detail(session, reply)}")
            if reason not in _REFUSALS:
                hint = f"; {_HINTS[reason]}" if reason in _HINTS else ""
                raise LaunchError(f"{base_url}{dialect.path}: {problems[-1]}{hint}")
        elif dialect.form == "ids" and dialect.wants_reply_ids and not reply.token_ids:
            problems.append("its replies have no token_ids, which later turns need")
        else:
            return dialect, problems
    raise LaunchError(f"{base_url} cannot take this load: {problems[0]}")


def fresh_salt() -> str:
    """So that no run finds its prompts in a cache that an earlier one filled."""
    return secrets.token_hex(4)


def shown_detail(session: aiohttp.ClientSession, reply: Reply) -> str:
    """One short line, without the key if the server quoted it."""
    key = session.headers.get("Authorization", "").removeprefix("Bearer ")
    detail = reply.detail.replace(key, "[key]") if key else reply.detail
    return "".join(filter(str.isprintable, " ".join(detail.split())[:300]))


class Run:
    """One load on one server. If `send` is cancelled, what was measured until then is still here."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str, dialect: Dialect, salt: str) -> None:
        self.salt = salt
        self.started = 0.0
        self.sent: list[tuple[float, Request]] = []  # in seconds from the start
        self.results: list[Result] = []  # of the requests that have ended
        self.details: dict[str, str] = {}  # an example for each reason of failure
        self.doubts: Counter[str] = Counter()  # what makes the figures less sure, and of how many requests it is true
        self._session, self._url, self._dialect = session, base_url + dialect.path, dialect

    async def send(
        self, requests: Sequence[Request], concurrency: int | None, show: Callable[[float], None] = lambda _: None
    ) -> None:
        pacer = Pacer(requests, concurrency)

        async def follow(due: tuple[float, Request] | None) -> None:
            history: History | None = None
            while due:
                history = await self._send_one(*due, history if due[1].turn else None)
                show(len(self.results) / len(requests))
                due = pacer.after(due[1], perf_counter() - self.started)

        self.started = perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for due in pacer.opening():
                await self._until(due[0])
                tasks.create_task(follow(due))

    async def _until(self, seconds: float) -> None:
        if (wait := self.started + seconds - perf_counter()) > 0:
            await asyncio.sleep(wait)

    async def _send_one(self, at: float, request: Request, history: History | None) -> History:
        await self._until(at)
        prompt = self._dialect.prompt(request, self.salt, history)
        body = self._dialect.body(prompt, request.output_tokens)
        reply = start_reply(body, len(prompt) if self._dialect.form == "ids" else request.input_tokens)
        self.sent.append((seconds := reply.result.sent - self.started, request))
        await stream(self._session, self._url, body, reply)
        self.results.append(reply.result)
        if reply.result.error is not None:
            self.details.setdefault(reply.result.error, shown_detail(self._session, reply))
        elif reply.counted_chunks:
            self.doubts["were counted in chunks, as the server gave no usage"] += 1
        elif reply.result.output_tokens < request.output_tokens:
            self.doubts["ended before the length that was asked for"] += 1
        if seconds - at > _LATE_SECONDS:
            self.doubts[f"were sent over {1000 * _LATE_SECONDS:g} ms late, as this client could not keep up"] += 1
        return self._dialect.with_reply(prompt, reply)
