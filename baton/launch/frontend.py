"""Runs the router and its HTTP server until a signal comes. `serve` and `router` share it."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uvicorn

from baton.console import Progress, announce
from baton.launch.network import BACKLOG, raise_file_limit, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from disagg.routing.file_store import FileStore
from disagg.routing.router import Router
from disagg.routing.updater import Updater
from disagg.weights.sources import Launched
from engine.settings import Settings
from engine.weights.files import tokenizer_digest
from server.app import create_app
from server.http.access import is_loopback
from server.http.connection import Connection
from server.http.gate import Gate
from server.model import ServedModel
from server.monitoring.metrics import Latencies, Metrics
from server.monitoring.status_log import log_status
from server.service import Service

log = logging.getLogger(__name__)

_LAUNCH_POLL_SECONDS = 0.03
_POLL_SECONDS = 0.2
# With the defaults, each token's short-lived futures age into the oldest generation, and force full collections.
_GC_THRESHOLDS = (10_000, 2, 10)
_ACCEPTS_PER_ROUND = 8  # libuv takes one connection from each descriptor in a round of the loop


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # StopSignal has them


async def run_frontend(
    settings: Settings,
    folder: Path,
    placeholder: Placeholder,
    endpoint: str,
    state: FileStore,
    stop: StopSignal,
    workers: Supervisor,
) -> None:
    model = ServedModel(settings.model, folder)
    latencies = Latencies()
    router = Router(
        settings.fleet,
        settings.admission,
        settings.model.context_length,
        endpoint,
        tokenizer_digest(folder),
        state,
        latencies.observe,
    )
    raise_file_limit()
    if not settings.http.api_key and not is_loopback(settings.http.host):
        log.warning("anyone who can reach %s can use this server; --api-key prevents that", settings.http.host)
    listener = placeholder.hand_over()
    launched = Launched(settings.model.model_path, settings.speculation.speculative_draft_model_path)
    updater = Updater(router, settings.state, model.config, launched, settings.compute.base_gpu_id)
    service = Service(settings, model, router, Metrics(router.fleet, latencies), updater, launched=not workers.ranks)
    http = _http_server(service)
    listeners = [listener] + [listener.dup() for _ in range(_ACCEPTS_PER_ROUND - 1)]
    serving = asyncio.create_task(http.serve(listeners))
    status = asyncio.create_task(log_status(router.fleet, service.metrics, settings.observability.status_interval))
    try:
        with Progress(model.name) as progress:
            while not (service.launched or stop.received):
                service.launched, fraction = workers.check_launch(router.fleet.membership.statuses())
                progress.show(fraction)
                await asyncio.sleep(0 if service.launched else _LAUNCH_POLL_SECONDS)
        if service.launched:
            gc.freeze()  # later collections skip the imported modules, and so never stall a stream for long
            gc.set_threshold(*_GC_THRESHOLDS)
            announce(url_of(listener), model.template is not None)
        if not workers.ranks:
            print(f"Requests get a 503 until a worker joins at {router.endpoint}", flush=True)
        while not stop.received and not serving.done():
            await _supervise(service, workers)
        await _finish_open_requests(service, stop, workers)
    finally:
        status.cancel()
        http.should_exit = True
        await updater.close()
        router.close()  # ends the open streams, so that the HTTP server need not wait for them
        await serving


async def _supervise(service: Service, workers: Supervisor) -> None:
    workers.supervise(service.fleet.membership.statuses())
    await asyncio.sleep(_POLL_SECONDS)


async def _finish_open_requests(service: Service, stop: StopSignal, workers: Supervisor) -> None:
    service.closing = True
    service.fleet.is_admitting = False
    seconds = service.settings.http.shutdown_timeout
    deadline = time.monotonic() + seconds
    if service.open_exchanges and not stop.urgent:
        log.info(
            "stopping: %d open requests have %g s to finish; a second signal ends them", service.open_exchanges, seconds
        )
    while service.open_exchanges and not stop.urgent and time.monotonic() < deadline:
        await _supervise(service, workers)


def _http_server(service: Service) -> _HttpServer:
    config = uvicorn.Config(
        Gate(create_app(service), service),
        http=partial(Connection, service),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so they never reuse one as it closes
        timeout_graceful_shutdown=2,
    )
    return _HttpServer(config)
