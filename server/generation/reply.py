"""The one mechanism under every generation route: submit requests, follow them, and always let them go."""

import asyncio
import time
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.request import Finish, Token
from server.generation.admission import admit
from server.generation.choice import Choice, Span
from server.generation.logprob_budget import LogprobBudget
from server.generation.sampling import TokenizedRequest
from server.http.gate import Exchange
from server.protocol.responses import HttpError, Json, encode_json, spelled
from server.service import Service

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_LARGE_EVENT_BYTES = 1 << 20
_LARGE_EVENT_RATE = 64 << 20  # bytes a second, for all of a reply's choices


class Format:
    """How a route words its reply. One is made when a request arrives, and serves that request alone."""

    echoes = False  # a choice's text begins with its prompt's

    def __init__(self) -> None:
        self.arrived = time.monotonic()

    def whole(self, choices: list[Choice]) -> Any:
        raise NotImplementedError

    def note(self, choice: Choice, span: Span) -> None:
        """An unstreamed reply's chance to word a span as it comes, so that `whole` never stalls the router."""

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        return []

    def event(self, choice: Choice, span: Span) -> Any:
        raise NotImplementedError

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        return []


class Reply(Response):
    """Requests are submitted only once this response runs, so that one `finally` covers their whole life."""

    def __init__(
        self,
        service: Service,
        reqs: list[TokenizedRequest],
        format: Format,
        streamed: bool,
        spelling: Mapping[str, str],
    ) -> None:
        super().__init__()
        self._service = service
        self._reqs = reqs
        self._format = format
        self._streamed = streamed
        self._spelling = spelling
        self._choices: list[Choice] = []
        self._rests_until = 0.0
        context_length = service.fleet.context_length or service.model.config.max_positions
        field = spelling.get("logprobs", "logprobs")
        self._budget = LogprobBudget(reqs, service.settings.admission.max_reply_logprobs, context_length, field)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["state"]["exchange"]
        try:
            self._budget.report(self._service.open_logprobs)
            with spelled(self._spelling):
                await admit(self._service, exchange, self._reqs, self._format.arrived, self._choices)
            if self._streamed:
                answer = self._send_events(send, exchange.send_directly)
            else:
                answer = self._send_whole(scope, receive, send)
            await _run([answer, _disconnection(receive)], until=asyncio.FIRST_COMPLETED)
        finally:
            self._close()
            self._budget.release(self._service.open_logprobs)

    def _close(self) -> None:
        for choice in self._choices:
            choice.stream.close()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._follow_all(None)
        rows = sum(self._size(choice, choice.tokens) for choice in self._choices)
        response = await self._service.model.offload(rows, lambda: Json(self._format.whole(self._choices)))
        await response(scope, receive, send)

    async def _send_events(self, send: Send, send_event: Send) -> None:
        for choice in self._choices:
            await choice.stream.accepted()
            _raise_if_failed(choice.req, choice.stream.finish)
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        if first_events := self._format.opening_events(self._choices):
            await send({"type": "http.response.body", "body": b"".join(map(_frame, first_events)), "more_body": True})
        try:
            await self._follow_all(send_event)
            last_events = self._format.closing_events(self._choices)
        except HttpError as error:
            self._close()  # now, since the client may be slow to take the last event
            last_events = [error.envelope()]
        await send({"type": "http.response.body", "body": b"".join(map(_frame, last_events)) + b"data: [DONE]\n\n"})

    async def _follow_all(self, send: Send | None) -> None:
        followers = [self._follow(choice, send) for choice in self._choices]
        followers += self._budget.watchers(self._choices, self._service.open_logprobs)
        if len(followers) == 1:
            await followers[0]
        else:
            await _run(followers, until=asyncio.FIRST_EXCEPTION)

    async def _follow(self, choice: Choice, send: Send | None) -> None:
        while choice.finish is None:
            await choice.wait()
            await self._service.turns.take()
            span = await choice.advance()
            self._service.metrics.generated_tokens += len(span.tokens)
            _raise_if_failed(choice.req, choice.finish)
            if send is None:
                self._format.note(choice, span)
            else:
                event = await self._event(choice, span)
                await send({"type": "http.response.body", "body": event, "more_body": True})
                if len(event) > _LARGE_EVENT_BYTES and choice.finish is None:
                    await self._rest_after(len(event))

    async def _rest_after(self, size: int) -> None:
        """A cumulative event repeats the whole reply. With one for each step, a long one would take the event loop.

        The next event has all the tokens that came meanwhile.
        """
        now = time.monotonic()
        self._rests_until = max(now, self._rests_until) + size / _LARGE_EVENT_RATE
        await asyncio.sleep(self._rests_until - now)

    async def _event(self, choice: Choice, span: Span) -> bytes:
        has_prompt = not span.start and (choice.scores or self._format.echoes)
        size = self._size(choice, span.tokens) if has_prompt else 0  # only the prompt's rows are many
        return await self._service.model.offload(size, lambda: _frame(self._format.event(choice, span)))

    def _size(self, choice: Choice, tokens: list[Token]) -> int:
        rows = (len(tokens) + len(choice.scores)) * max(1, choice.req.logprobs_per_token)
        return rows + len(choice.req.prompt) * self._format.echoes


def _frame(event: Any) -> bytes:
    return b"data: %b\n\n" % encode_json(event)


def _raise_if_failed(req: TokenizedRequest, finish: Finish | None) -> None:
    if finish is not None and finish.reason == "refused":
        field = finish.field or req.grammar_field
        raise HttpError(400, f"{field} is refused: {finish.message}", field)
    if finish is not None and finish.reason == "error":
        raise HttpError(503, f"generation failed: {finish.message}", code="generation_failed")


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _run(coroutines: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    """Run side by side, cancel whatever is left at the end, and raise the first failure."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
    if failures := [error for task in done if (error := task.exception())]:
        raise failures[0]
