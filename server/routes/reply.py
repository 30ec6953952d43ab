"""Sends a generation over HTTP, whole or as a stream, in the words of a route's format."""

import asyncio
from collections.abc import Mapping
from contextlib import closing

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from server.generation.generation import Generation
from server.generation.sampling import TokenizedRequest
from server.http.responses import Json
from server.http.route import service_of
from server.routes.format import Format
from server.routes.origin import Origin
from server.routes.stream import EventStream, check_resumable

_TOKENS_PER_UNIT = 16  # of offloaded work: hashing a token is that much quicker than making one


class Reply(Response):
    """The generation starts only once this response runs, so that one `with` covers its whole life."""

    def __init__(
        self,
        request: Request,
        origin: Origin,
        reqs: list[TokenizedRequest],
        format: Format,
        spelling: Mapping[str, str],
    ) -> None:
        self.background = None  # it has no use for the body and headers that its base would make
        self._service, self._exchange = service_of(request), request.state.exchange
        self._origin, self._reqs, self._format = origin, reqs, format
        self._path = request.scope["path"]
        self._generation = Generation(self._service, self._exchange.ticket, reqs, spelling)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = self._origin
        fingerprint = await self._fingerprint() if origin.is_streamed else 0
        if origin.resumes:
            check_resumable(self._service, origin.resumes, fingerprint, {req.adapter for req in self._reqs})
        with closing(self._generation):
            await self._generation.start(is_repeat=bool(origin.resumes))
            sending = self._stream(fingerprint, send) if origin.is_streamed else self._send_whole(scope, receive, send)
            try:
                async with asyncio.timeout(None) as stay:  # cheaper than a second task, and a wait for both
                    watch = asyncio.create_task(_end_at_disconnection(receive, stay))
                    try:
                        await sending
                    finally:
                        watch.cancel()
            except TimeoutError:
                if not stay.expired():
                    raise

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        format, offload = self._format, self._service.model.offload
        deltas = await self._generation.whole(format.note)
        size = sum(map(format.size, deltas))
        content = await offload(size, lambda: format.whole(deltas))
        await format.conclude()
        await (await offload(size, lambda: Json(content)))(scope, receive, send)

    async def _stream(self, fingerprint: int, send: Send) -> None:
        service, generation = self._service, self._generation
        await generation.accepted()
        await EventStream(
            service, generation, self._format, self._origin, fingerprint, self._exchange.send_directly
        ).run(send)

    async def _fingerprint(self) -> int:
        service, reqs = self._service, self._reqs
        wording = self._path, service.settings.http.incremental_streaming_output
        size = (self._exchange.body_bytes + sum(req.length for req in reqs)) // _TOKENS_PER_UNIT
        return await service.model.offload(size, lambda: self._origin.fingerprint(reqs, wording))


async def _end_at_disconnection(receive: Receive, stay: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    stay.reschedule(0)
