"""What every request passes before its route: it gets an id, shows its key, and is turned away if there is no room.

The checks come with the headers, so a refusal costs no parsing or tokenizing. A place in the queue is taken only once
the body is whole, so a client that stalls keeps nobody out.
"""

import logging
import re
import secrets
import time

from starlette.applications import Starlette
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.http.access import GENERATION_PATHS, OPEN_PATHS, Access
from server.http.sites import Sites
from server.limits import MAX_BODY_BYTES, MAX_OPEN_BODY_BYTES, MAX_REQUEST_ID_CHARACTERS
from server.protocol.responses import HttpError
from server.service import Service

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(rb"[\w.:+/=-]{1,%d}" % MAX_REQUEST_ID_CHARACTERS)  # safe in a log line and in a header


class Exchange:
    """One HTTP request and its response. Routes find it in `request.state.exchange`."""

    def __init__(self, gate: "Gate", id: bytes, receive: Receive, send: Send) -> None:
        self.id = id.decode()
        self.status = 0
        self.body_bytes = 0
        self.needs_place = False  # in the queue, as soon as its body is whole
        self._places = self._tokens = 0
        self.send_directly = send  # for a stream's events: each layer in between would cost time for every token
        self._gate = gate
        self._receive = receive

    def hold(self, places: int, tokens: int) -> None:
        """Change its share of the queue: places for choices not yet submitted, and prompt tokens. Raises a 429."""
        gate, more_places, more_tokens = self._gate, places - self._places, tokens - self._tokens
        gate.check_room(more_places, more_tokens)
        gate.places += more_places
        gate.tokens += more_tokens
        self._places, self._tokens = places, tokens

    async def receive(self) -> Message:
        message = await self._receive()
        if size := len(message.get("body", b"")):
            self._gate.check_body(self.body_bytes, size)
            self.body_bytes += size
            self._gate.body_bytes += size
        if self.needs_place and message["type"] == "http.request" and not message.get("more_body"):
            self.needs_place = False
            self.hold(1, 0)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {**message, "headers": [*message["headers"], (b"x-request-id", self.id.encode())]}
        await self.send_directly(message)


class Gate:
    def __init__(self, app: Starlette, service: Service) -> None:
        self.places = 0  # in the queue, for choices that are being parsed, tokenized or submitted
        self.tokens = 0  # in the prompts of all open choices
        self.body_bytes = 0  # of all open requests
        self._app = app
        self._service = service
        sites = Sites(service.settings.http)
        self._access = Access(service.settings.http, sites, self._has_route)
        self._outermost = sites.with_cors(self._serve)  # a preflight has no key, and a page must be able to read a 401

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outermost(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, path, began, headers = self._service, scope["path"], time.monotonic(), dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        exchange = Exchange(
            self, given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8).encode(), receive, send
        )
        scope.setdefault("state", {})["exchange"] = exchange
        is_work = path not in OPEN_PATHS
        service.open_exchanges += is_work
        try:
            answer = self._admit(scope, exchange, int(headers.get(b"content-length", 0)))
            await answer(scope, exchange.receive, exchange.send)
        except Exception:
            log.error("request %s failed; its traceback follows", exchange.id)
            raise
        finally:
            del scope["state"]["exchange"]  # a cycle, which would keep the request until a full collection
            exchange.hold(0, 0)
            self.body_bytes -= exchange.body_bytes
            service.open_exchanges -= is_work
            if is_work:
                outcome = exchange.status or "no response"
                service.metrics.responses[exchange.status] += 1
                seconds = time.monotonic() - began
                log.debug("request %s: %s %.200r: %s in %.3f s", exchange.id, scope["method"], path, outcome, seconds)

    def check_body(self, so_far: int, more: int) -> None:
        if so_far + more > MAX_BODY_BYTES:
            raise HttpError(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes")
        if self.body_bytes + more > MAX_OPEN_BODY_BYTES:
            raise HttpError(
                429, f"open requests hold {self.body_bytes} bytes, all there is room for", code="overloaded"
            )

    def check_room(self, places: int, tokens: int) -> None:
        settings, fleet = self._service.settings.admission, self._service.fleet
        if places > 0 and (taken := fleet.open_requests + self.places) + places > settings.max_queued_requests:
            message = f"{taken} requests are open, of at most {settings.max_queued_requests}"
            raise HttpError(429, message, code="overloaded")
        if tokens > 0 and self.tokens + tokens > settings.max_queued_tokens:
            message = f"open requests hold {self.tokens} prompt tokens, of at most {settings.max_queued_tokens}"
            raise HttpError(429, message, code="overloaded")

    def _admit(self, scope: Scope, exchange: Exchange, body_bytes: int) -> ASGIApp:
        """The application, or a refusal."""
        try:
            self._access.check(scope)
            self.check_body(0, body_bytes)
            if scope["path"] in GENERATION_PATHS:
                if self._service.closing:
                    raise HttpError(503, "the server is shutting down")
                self.check_room(1, 1)
                exchange.needs_place = True
        except HttpError as error:
            return error.response()
        return self._app

    def _has_route(self, scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] != Match.NONE for route in self._app.routes)
