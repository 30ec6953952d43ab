"""The router's life, whatever is in front of it: it opens, waits for its workers, watches them, and closes."""

import asyncio
import gc
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.launch.workers import Launch
from disagg.routing.adapter_loader import AdapterLoader
from disagg.routing.desired import RouterStatus
from disagg.routing.router import Router
from disagg.routing.updater import Updater
from disagg.weights.errors import UpdateFailed
from disagg.weights.sources import Launched
from engine.weights.files import tokenizer_digest
from server.model import ServedModel
from server.monitoring.metrics import Latencies, Metrics
from server.monitoring.status_log import log_status
from server.routes.messages.request import ANTHROPIC_PREFIX
from server.service import Service
from server.store.interface import Store
from server.store.memory import MemoryStore

_LAUNCH_POLL_SECONDS = 0.03
_POLL_SECONDS = 0.2
# With the defaults, each token's short-lived futures age into the oldest generation, and force full collections.
_GC_THRESHOLDS = (10_000, 2, 10)


@asynccontextmanager
async def open_service(launch: Launch) -> AsyncIterator[Service]:
    """Leaving it ends the open requests."""
    settings, latencies = launch.settings, Latencies()
    model = ServedModel(settings.model, launch.folder)
    router = Router(
        settings.fleet,
        settings.admission,
        settings.model.context_length,
        launch.endpoint,
        tokenizer_digest(launch.folder),
        launch.state,
        latencies.observe,
    )
    loader = AdapterLoader(router, settings.lora, partial(_check_adapter_name, model))
    await loader.read_given()
    launched = Launched(settings.model.model_path, settings.speculation.speculative_draft_model_path)
    updater = Updater(router, settings.state, model.config, launched, settings.compute.base_gpu_id)
    metrics = Metrics(router.fleet, latencies)
    responses = _response_store(settings.state.state_store)
    service = Service(
        settings, model, router, metrics, updater, loader, store=responses, launched=not launch.workers.ranks
    )
    await router.start(partial(_describe, service, version("baton-serve")))
    status = asyncio.create_task(log_status(router.fleet, metrics, settings.observability.status_interval))
    try:
        await loader.launch()
        yield service
    finally:
        status.cancel()
        loader.close()
        await responses.close()
        await updater.close()
        await router.close()


def _check_adapter_name(model: ServedModel, name: str) -> None:
    if name != name.strip() or not name.isprintable():  # it would look like another name, in lists and in logs
        raise UpdateFailed(f"the name {name!r} must be printable, with no space at either end")
    # Once such an adapter was unloaded, its requests would get the base model.
    if model.adapter_of(name) != name or name.startswith(ANTHROPIC_PREFIX):
        raise UpdateFailed(f"to clients, the name {name!r} stands for the base model; choose another")


def _response_store(url: str | None) -> Store:
    if not (url and url.startswith("etcd")):
        return MemoryStore()
    from disagg.etcd import Address, Etcd  # aiohttp would slow every other launch
    from server.store.etcd import EtcdResponses

    return EtcdResponses(Etcd(Address.parse(url)))


def _describe(service: Service, release: str) -> RouterStatus:
    http, fleet, host = service.settings.http, service.fleet, socket.gethostname()
    address = host if http.host in ("", "0.0.0.0", "::") else f"[{http.host}]" if ":" in http.host else http.host
    url = f"{'https' if http.ssl_certfile else 'http'}://{address}:{http.port}"
    state = "stopping" if service.closing else "ready" if service.launched and fleet.has_workers else "starting"
    id, has_lora_paths = service.router.store.name, bool(service.settings.lora.lora_paths)
    return RouterStatus(id, url, host, release, state, fleet.open_requests, fleet.weight_version, has_lora_paths)


async def await_workers(
    service: Service, workers: Supervisor, stop: StopSignal, show: Callable[[float], object]
) -> bool:
    """False if a signal came first. `show` is told how far they have got. Raises LaunchError."""
    while not (service.launched or stop.received):
        are_ready, fraction = workers.check_launch(service.fleet.membership.statuses())
        service.launched = service.adapter_loader.check_launch() and are_ready
        show(fraction)
        await asyncio.sleep(0 if service.launched else _LAUNCH_POLL_SECONDS)
    if service.launched:
        gc.freeze()  # later collections skip the imported modules, and so never stall a stream for long
        gc.set_threshold(*_GC_THRESHOLDS)
    return service.launched


async def supervise(service: Service, workers: Supervisor, until: Callable[[], object]) -> None:
    while not until():
        service.adapter_loader.check_launch()  # a router that has no workers of its own has not waited for it
        workers.supervise(service.fleet.membership.statuses())
        await asyncio.sleep(_POLL_SECONDS)
