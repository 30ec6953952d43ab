"""uvicorn's HTTP connection, with what it lacks: deadlines for a stalled client, and a limit on headers."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server.http.responses import HttpError, encode_json, refusal_of
from server.limits import MAX_HEADER_BYTES
from server.service import Service

log = logging.getLogger(__name__)

_CHECKS = 10  # in each timeout


class Connection(HttpToolsProtocol):
    """Time is counted in checks, so that a stall of the router's own is never blamed on a client."""

    def __init__(self, service: Service, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.url = b""  # uvicorn sets it only once a request has begun
        self._metrics = service.metrics
        self._timeout = service.settings.http.client_timeout
        self._checks_receiving: int | None = 0  # None between requests, when uvicorn's keep-alive timeout holds
        self._checks_blocked = 0
        self._unsent = 0
        self._header_bytes: int | None = 0  # None once the headers are complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport.get_extra_info("socket")
        self._timer = self.loop.call_later(self._timeout / _CHECKS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._checks_receiving is None:  # even a blank line cancels the keep-alive timeout
            self._checks_receiving = 0
        if self._header_bytes is not None:
            room, self._header_bytes = MAX_HEADER_BYTES - self._header_bytes, self._header_bytes + len(data)
            if len(data) > room:  # most likely the body came with them
                cycle = self.cycle
                super().data_received(data[:room])
                if self.cycle is cycle:
                    self._refuse(HttpError(431, f"the headers are larger than the limit of {MAX_HEADER_BYTES} bytes"))
                data = data[room:]
        if not self.transport.is_closing():
            super().data_received(data)

    def on_message_begin(self) -> None:
        self._checks_receiving = self._checks_receiving or 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.cycle.response_complete:
            self._checks_receiving = None
        else:  # it was refused early, and the rest of its body has cancelled the keep-alive timeout
            self._checks_receiving = 0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._checks_blocked = 0
        super().resume_writing()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            # TLS would wait for the client to close as well, and an idle one is not listening. Unsent bytes still go.
            with suppress(OSError), self._socket.dup() as own:
                own.shutdown(socket.SHUT_RD)

    def break_off(self) -> None:
        """A response that has begun gets no end, so its client cannot take it for whole."""
        if self.cycle and self.cycle.response_started and not self.cycle.response_complete:
            self.transport.abort()

    def _check(self) -> None:
        self._timer = self.loop.call_later(self._timeout / _CHECKS, self._check)
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        is_blocked = (self.flow.write_paused or self.transport.is_closing()) and self._unsent >= max(before, 1)
        self._checks_blocked = self._checks_blocked + 1 if is_blocked else 0
        is_answering = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
        if self._checks_receiving is not None and not is_answering and not self.pipeline:
            self._checks_receiving += 1
        if self._checks_blocked > _CHECKS:
            self._note_cut("reading")
            self.transport.abort()  # the request sees a disconnection, and lets go of everything
        elif (self._checks_receiving or 0) > _CHECKS and not self.transport.is_closing():
            if self._header_bytes == 0:  # it was only idle
                self.transport.close()
            else:
                self._note_cut("sending")
                self._refuse(HttpError(408, f"the request did not arrive within {self._timeout:g} seconds"))

    def _refuse(self, error: HttpError) -> None:
        is_answered = self._header_bytes is None and self.cycle.response_started
        if not is_answered and not self.transport.is_closing():
            body = encode_json(refusal_of(error, self.url.decode("latin-1")).envelope())
            head = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(head % (error.status, len(body)) + body)
        self.transport.close()

    def _note_cut(self, stopped: str) -> None:
        self._metrics.stalled_clients[stopped] += 1
        log.debug("cut off the client at %s: it stopped %s", self.client, stopped)
