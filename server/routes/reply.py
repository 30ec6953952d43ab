"""Sends a generation over HTTP, whole or as server-sent events, in the words of a route's format."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.errors import RequestError
from server.errors import GenerationFailed
from server.generation.choice import Choice, Delta
from server.generation.generation import Generation
from server.generation.sampling import TokenizedRequest
from server.http.responses import HttpError, Json, encode_json, refusal_of
from server.http.route import service_of

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]
_FRAME = b"data: %b\n\n"
_LARGE_EVENT_BYTES = 1 << 20
_LARGE_EVENT_RATE = 64 << 20  # bytes a second, for all of a reply's choices
_HEARTBEAT_SECONDS = 15


class Format:
    """How a route words its reply. Each serves one request."""

    echoes = False  # a choice's text begins with its prompt's
    trailer = _FRAME % b"[DONE]"  # after a stream's last event
    heartbeat = b""  # sent now and then, for clients that would give up on a stream during a long prefill

    def whole(self, deltas: list[Delta]) -> Any:
        raise NotImplementedError

    def note(self, choice: Choice) -> None:
        """An unstreamed reply's chance to word tokens as they come, so that `whole` never stalls the router."""

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        return []

    def event(self, delta: Delta) -> Any:
        raise NotImplementedError

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        return []

    def failure_events(self, error: HttpError) -> list[Any]:
        """In place of the closing ones."""
        return [error.envelope()]

    def frame(self, event: Any) -> bytes:
        return _FRAME % encode_json(event)

    def frames(self, events: Iterable[Any]) -> bytes:
        return b"".join(map(self.frame, events))

    def framed(self, delta: Delta) -> bytes:
        return self.frame(self.event(delta))


class TypedFormat(Format):
    """A delta makes any number of events, and each is named after its `type`."""

    trailer = b""

    def events(self, delta: Delta) -> Iterable[dict[str, Any]]:
        raise NotImplementedError

    def frame(self, event: Any) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))

    def framed(self, delta: Delta) -> bytes:
        return self.frames(self.events(delta))


class Reply(Response):
    """The generation starts only once this response runs, so that one `with` covers its whole life."""

    def __init__(
        self, request: Request, reqs: list[TokenizedRequest], format: Format, stream: bool, spelling: Mapping[str, str]
    ) -> None:
        super().__init__()
        service, exchange = service_of(request), request.state.exchange
        self._generation = Generation(service, exchange.ticket, reqs, spelling)
        self._format, self._streamed = format, stream
        self._offload, self._send_event = service.model.offload, exchange.send_directly

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._generation):
            await self._generation.start()
            sending = self._send_events(send) if self._streamed else self._send_whole(scope, receive, send)
            answer, left = asyncio.create_task(sending), asyncio.create_task(_disconnection(receive))
            try:
                done, _ = await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answer.cancel()
                left.cancel()
            for task in done:
                task.result()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas = await self._generation.whole(self._format.note)
        response = await self._offload(sum(map(self._size, deltas)), lambda: Json(self._format.whole(deltas)))
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        generation, format = self._generation, self._format
        await generation.accepted()
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        if first_events := format.opening_events(generation.choices):
            await send({"type": "http.response.body", "body": format.frames(first_events), "more_body": True})
        beating = asyncio.create_task(self._beat()) if format.heartbeat else None
        try:
            async for delta in generation.stream():
                # Only a prompt's rows are many.
                has_prompt = not delta.start and (delta.choice.scores or format.echoes)
                event = await self._long_event(delta) if has_prompt else format.framed(delta)
                await self._send_event({"type": "http.response.body", "body": event, "more_body": True})
                # A cumulative event repeats the whole reply. With one for each step, a long one would take the loop.
                if len(event) > _LARGE_EVENT_BYTES and delta.choice.finish is None:
                    await asyncio.sleep(len(event) / _LARGE_EVENT_RATE)
            last_events = format.closing_events(generation.choices)
        except (RequestError, GenerationFailed) as error:
            generation.close()  # now, since the client may be slow to take the last event
            last_events = format.failure_events(refusal_of(error))
        finally:
            if beating:
                beating.cancel()
        await send({"type": "http.response.body", "body": format.frames(last_events) + format.trailer})

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._send_event({"type": "http.response.body", "body": self._format.heartbeat, "more_body": True})

    async def _long_event(self, delta: Delta) -> bytes:
        return await self._offload(self._size(delta), lambda: self._format.framed(delta))

    def _size(self, delta: Delta) -> int:
        req, rows = delta.choice.req, len(delta.tokens) + len(delta.choice.scores)
        return rows * max(1, req.logprobs_per_token) + len(req.prompt) * self._format.echoes


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
