"""What every request passes before its route: it gets an id, shows its key, and is turned away if there is no room.

The checks come with the headers, so a refusal costs no parsing or tokenizing. A place in the queue is taken only once
the body is whole, so a client that stalls keeps nobody out.
"""

import logging
import re
import secrets
import time

from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from disagg.routing.fleet import Overloaded
from server.http.access import Access
from server.http.responses import HttpError, refusal_of
from server.http.route import Role
from server.http.sites import Sites
from server.limits import MAX_BODY_BYTES, MAX_OPEN_BODY_BYTES, MAX_REQUEST_ID_CHARACTERS
from server.monitoring.tracer import Tracer
from server.service import Service, Ticket

log = logging.getLogger(__name__)

_UPLOADS = "/update_weights_from_tensor"  # only its first bytes say whether its body will be held
_REQUEST_ID = re.compile(rb"[\w.:+/=-]{1,%d}" % MAX_REQUEST_ID_CHARACTERS)  # safe in a log line and in a header


class Exchange:
    """One HTTP request and its response. Routes find it in `request.state.exchange`."""

    def __init__(self, gate: "Gate", ticket: Ticket, receive: Receive, send: Send) -> None:
        self.ticket = ticket
        self.caller = b""  # the digest of its key, if that is one of ours
        self.status = 0
        self.body_bytes = 0
        self.is_streamed = False  # its route keeps none of the rest of its body, which may then have any size
        self.needs_place = False  # in the queue, as soon as its body is whole
        self.send_directly = send  # for a stream's events: each layer in between would cost time for every token
        self._gate = gate
        self._receive = receive

    async def receive(self) -> Message:
        message = await self._receive()
        if not self.is_streamed and (size := len(message.get("body", b""))):
            self.add_to_body(size)
        if self.needs_place and message["type"] == "http.request" and not message.get("more_body"):
            self.needs_place, self.ticket.arrived = False, time.monotonic()
            self.ticket.hold(1, 0)
        return message

    def add_to_body(self, size: int) -> None:
        self._gate.check_body(self.body_bytes, size)
        self.body_bytes += size
        self._gate.body_bytes += size

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message = {**message, "headers": [*message["headers"], (b"x-request-id", self.ticket.id.encode())]}
        await self.send_directly(message)


class Gate:
    def __init__(self, app: Starlette, service: Service, tracer: Tracer | None = None) -> None:
        self.body_bytes = 0  # of all open requests
        self._app = app
        self._service = service
        self._tracer = tracer
        sites = Sites(service.settings.http)
        self._access = Access(service.settings.http, sites, app.routes)
        self._outermost = sites.with_cors(self._serve)  # a preflight has no key, and a page must be able to read a 401

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._outermost(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, path, began, headers = self._service, scope["path"], time.monotonic(), dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        ticket = Ticket(service, given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8))
        scope.setdefault("state", {})["exchange"] = exchange = Exchange(self, ticket, receive, send)
        role = self._access.role_of(path)
        is_work = role != Role.OPEN
        service.open_exchanges += is_work
        if self._tracer and is_work:
            ticket.span = self._tracer.begin(scope["method"], self._access.pattern_of(path), headers, ticket.id)
        has_raised = False
        try:
            answer = self._admit(scope, role, exchange, int(headers.get(b"content-length", 0)))
            await answer(scope, exchange.receive, exchange.send)
        except Exception:
            has_raised = True
            log.error("request %s failed; its traceback follows", ticket.id)
            raise
        finally:
            del scope["state"]["exchange"]  # a cycle, which would keep the request until a full collection
            ticket.hold(0, 0)
            self.body_bytes -= exchange.body_bytes
            service.open_exchanges -= is_work
            if ticket.span:
                ticket.span.end(exchange.status, has_raised)
                ticket.span = None  # its records lead back to the ticket
            if is_work:
                outcome = exchange.status or "no response"
                service.metrics.responses[exchange.status] += 1
                seconds = time.monotonic() - began
                log.debug("request %s: %s %.200r: %s in %.3f s", ticket.id, scope["method"], path, outcome, seconds)

    def check_body(self, so_far: int, more: int) -> None:
        if so_far + more > MAX_BODY_BYTES:
            raise HttpError(413, f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes")
        if self.body_bytes + more > MAX_OPEN_BODY_BYTES:
            raise HttpError(
                429, f"open requests hold {self.body_bytes} bytes, all there is room for", code="overloaded"
            )

    def _admit(self, scope: Scope, role: Role, exchange: Exchange, body_bytes: int) -> ASGIApp:
        """The application, or a refusal."""
        try:
            exchange.caller = self._access.check(scope, role)
            self.check_body(0, 0 if scope["path"] == _UPLOADS else body_bytes)
            if role == Role.GENERATION:
                if self._service.closing:
                    raise HttpError(503, "the server is shutting down")
                self._service.check_room(1, 1)
                exchange.needs_place = True
        except (HttpError, Overloaded) as error:
            return refusal_of(error, scope["path"]).response()
        return self._app
