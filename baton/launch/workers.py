"""Starts the workers of one host, with the state and the sockets that they share with their router."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.options import Given
from baton.options.gpus import settings_for_this_host
from disagg.routing.desired import Desired
from disagg.routing.file_store import FileStore
from disagg.routing.state_folder import OpenStore, open_store
from disagg.sockets.folder import socket_folder
from disagg.workers.places import agreed
from disagg.workers.topology import workers_on_one_host
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.settings import Settings
from engine.trace.file import prepare_trace
from engine.weights.files import model_folder


@dataclass(frozen=True)
class Launch:
    """What a router needs."""

    settings: Settings
    folder: Path  # the model's
    endpoint: str
    state: OpenStore
    workers: Supervisor
    scratch: str = ""  # a private folder, which goes however this process ends


def settings_for_serve(given: Given) -> Settings:
    settings = settings_for_this_host(given)
    if settings.fleet.disaggregation_mode != "null":
        raise LaunchError("--disaggregation-mode is for `baton worker`; `serve` takes --prefill-workers")
    if settings.parallel.nnodes > 1:
        raise LaunchError("--nnodes is for `baton worker`; `serve`, `run-batch` and `LLM` run on one host")
    return settings


@contextmanager
def start_workers(settings: Settings, stop: StopSignal, port: int | None, endpoint: str | None) -> Iterator[Launch]:
    """`port` is the one that the router has bound. Without one, its state ends with it. Raises LaunchError."""
    model, trace = settings.model.model_path, settings.observability.profile
    if trace:
        prepare_trace(trace, afresh=False)
    load_config(model_folder(model, weights=False))  # refuse a model before downloading its weights
    resolved = agreed(settings, sum(each.parallel.ranks for each in workers_on_one_host(settings)))

    stop.defer()
    with ExitStack() as cleanup:
        sockets = cleanup.enter_context(socket_folder())
        kept = replace(settings.state, state_store=Path(sockets, "state").as_uri()) if port is None else settings.state
        state = cleanup.enter_context(closing(open_store(kept, model, settings.http.port)))
        if port is None and isinstance(state, FileStore):  # lets go of updated weights, wherever they were put
            cleanup.callback(state.save, Desired())
        if not endpoint:  # no worker of an earlier launch can join
            state.forget_workers()
        if trace:  # only now, so that a launch that is refused leaves the last trace alone
            prepare_trace(trace, afresh=True)
        endpoint = endpoint or f"ipc://{sockets}/router"
        resolved = resolved.replace(port=port or 0, weights_dir=state.weights_dir)
        workers = Supervisor(workers_on_one_host(resolved.replace(router=endpoint)), sockets)
        cleanup.callback(workers.stop)
        as_named = replace(resolved, model=settings.model, speculation=settings.speculation)
        yield Launch(as_named, Path(resolved.model.model_path), endpoint, state, workers, sockets)
