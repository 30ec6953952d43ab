"""Runs the router and its HTTP server until a signal comes. `serve` and `router` share it."""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import uvicorn

from baton.console import Progress, announce
from baton.launch.network import BACKLOG, raise_file_limit, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.service import await_workers, open_service, supervise
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.launch.workers import Launch
from engine.request import Finish
from server.app import create_app
from server.http.access import is_loopback
from server.http.connection import Connection
from server.http.gate import Gate
from server.monitoring.tracer import Tracer, open_tracer
from server.service import Service

log = logging.getLogger(__name__)

_ACCEPTS_PER_ROUND = 8  # libuv takes one connection from each descriptor in a round of the loop


class _HttpServer(uvicorn.Server):
    def __init__(self, service: Service, tls: ssl.SSLContext | None, tracer: Tracer | None) -> None:
        config = uvicorn.Config(
            Gate(create_app(service), service, tracer),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so they never reuse one as it closes
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._service, self._tls = service, tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would listen too, but takes neither a ready TLS context nor a deadline for handshakes."""
        await super().startup([])
        connect = partial(Connection, self._service, config=self.config, server_state=self.server_state, app_state={})
        seconds = self._service.settings.http.client_timeout if self._tls else None
        for each in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                connect,
                sock=each,
                backlog=BACKLOG,
                ssl=self._tls,
                ssl_handshake_timeout=seconds,
                ssl_shutdown_timeout=seconds,
            )
            self.servers.append(server)

    def leave_requests_to_peers(self) -> None:
        """An abort would be final. A broken stream can be resumed at another router, and a 503 repeated there."""
        if not self._service.settings.http.disable_event_ids:
            for each in list(self.server_state.connections):
                cast(Connection, each).break_off()
        self._service.fleet.end_all(Finish("error", "this router is shutting down; send the request to another"))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # StopSignal has them


async def run_frontend(launch: Launch, placeholder: Placeholder, stop: StopSignal) -> None:
    model = launch.settings.model
    with open_tracer(
        launch.settings.observability.otlp_traces_endpoint, model.served_model_name or model.model_path
    ) as tracer:
        await _serve(launch, placeholder, stop, tracer)


async def _serve(launch: Launch, placeholder: Placeholder, stop: StopSignal, tracer: Tracer | None) -> None:
    settings, workers, serving = launch.settings, launch.workers, None
    try:
        async with open_service(launch) as service:
            raise_file_limit()
            if not settings.http.api_key and not is_loopback(settings.http.host):
                log.warning("anyone who can reach %s can use this server; --api-key prevents that", settings.http.host)
            listener, http = placeholder.hand_over(), _HttpServer(service, placeholder.tls, tracer)
            listeners = [listener] + [listener.dup() for _ in range(_ACCEPTS_PER_ROUND - 1)]
            task = serving = asyncio.create_task(http.serve(listeners))
            try:
                with Progress(service.model.name) as progress:
                    is_ready = await await_workers(service, workers, stop, progress.show)
                if is_ready:
                    announce(
                        url_of(listener, "https" if placeholder.tls else "http"), service.model.template is not None
                    )
                if not workers.ranks:
                    print(f"Requests get a 503 until a worker joins at {service.router.endpoint}", flush=True)
                await supervise(service, workers, until=lambda: stop.received or task.done())
                await _finish_open_requests(service, stop, workers)
                if service.router.store.is_shared:
                    http.leave_requests_to_peers()
            finally:
                http.should_exit = True
    finally:
        if serving:  # the service has ended the open streams, so the HTTP server need not wait for them
            await serving


async def _finish_open_requests(service: Service, stop: StopSignal, workers: Supervisor) -> None:
    service.closing = True
    service.fleet.is_admitting = False
    seconds = service.settings.http.shutdown_timeout
    deadline = time.monotonic() + seconds
    if service.open_exchanges and not stop.urgent:
        log.info(
            "stopping: %d open requests have %g s to finish; a second signal ends them", service.open_exchanges, seconds
        )
    await supervise(service, workers, lambda: not service.open_exchanges or stop.urgent or time.monotonic() >= deadline)
