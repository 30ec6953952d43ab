"""Runs the router and its HTTP server until a signal comes. `serve` and `router` share it."""

import asyncio
import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
import uvloop

from disagg.router import Router
from engine.model.files import tokenizer_digest
from engine.settings import Settings
from server.app import create_app
from server.cli.console import Progress, announce
from server.cli.network import BACKLOG, url_of
from server.cli.signals import StopSignal
from server.cli.supervisor import Supervisor
from server.metrics import Metrics
from server.model import ServedModel
from server.service import Service

_LAUNCH_POLL_SECONDS = 0.03
_POLL_SECONDS = 0.2


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # StopSignal has them


def run_frontend(
    settings: Settings,
    folder: Path,
    listener: socket.socket,
    endpoint: str,
    stop: StopSignal,
    workers: Supervisor | None,
) -> None:
    model = ServedModel(settings, folder)
    router = Router(settings, endpoint, tokenizer_digest(folder))
    uvloop.run(_run(settings, model, listener, router, stop, workers))


async def _run(
    settings: Settings,
    model: ServedModel,
    listener: socket.socket,
    router: Router,
    stop: StopSignal,
    workers: Supervisor | None,
) -> None:
    url = url_of(listener)
    await router.start()
    service = Service(settings, model, router, Metrics(router), launched=workers is None)
    http = _http_server(service)
    serving = asyncio.create_task(http.serve([listener]))
    try:
        if workers is not None:
            await _wait_for_workers(service, workers, stop)
        if service.launched:
            gc.freeze()  # later collections skip the imported modules, and so never stall a stream for long
            announce(url, model.template is not None)
        if workers is None:
            print(f"Requests get a 503 until a worker joins at {router.endpoint}", flush=True)
        while not stop.received and not serving.done():
            if workers is not None:
                workers.restart_dead()
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        http.should_exit = True
        await router.close()  # ends the open streams, so that the HTTP server need not wait for them
        await serving


def _http_server(service: Service) -> _HttpServer:
    config = uvicorn.Config(
        create_app(service),
        http="httptools",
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


async def _wait_for_workers(service: Service, workers: Supervisor, stop: StopSignal) -> None:
    progress, pids, ranks = Progress(service.model.name), workers.pids(), workers.ranks()
    try:
        while not stop.received:
            workers.check_launch()
            ours = [worker for worker in service.router.workers() if worker.worker_pid in pids]
            if sum(worker.state == "ready" for worker in ours) == ranks:
                service.launched = True
                return
            progress.show(sum(worker.progress if worker.state == "starting" else 1 for worker in ours) / ranks)
            await asyncio.sleep(_LAUNCH_POLL_SECONDS)
    finally:
        progress.clear()
