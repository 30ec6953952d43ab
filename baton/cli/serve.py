"""`baton serve`: the router in this process, and each worker in a child."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import uvloop

from baton.launch.network import checked_endpoint, listen
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.options import parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import SETTINGS
from disagg.logs import start_logging
from disagg.routing.state_folder import open_store
from disagg.sockets.folder import socket_folder
from disagg.workers.places import agreed
from disagg.workers.topology import workers_on_one_host
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.settings import Settings
from engine.trace.file import prepare_trace
from engine.weights.files import model_folder


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    settings = settings_for_this_host(parse_options("serve", arguments, SETTINGS, environment))
    if settings.fleet.disaggregation_mode != "null":
        raise LaunchError("--disaggregation-mode is for `baton worker`; `serve` takes --prefill-workers")
    if settings.parallel.nnodes > 1:
        raise LaunchError("--nnodes is for `baton worker`; `serve` runs on one host")
    return settings


def run(arguments: list[str]) -> None:
    stop = StopSignal()
    settings = parse(arguments)
    endpoint = settings.fleet.worker_endpoint and checked_endpoint(settings.fleet, "worker_endpoint")
    start_logging(settings.observability.log_level, "router")
    listener = listen(settings.http.host, settings.http.port)
    placeholder = Placeholder(listener)
    model, trace = settings.model.model_path, settings.observability.profile
    if trace:
        prepare_trace(trace, afresh=False)
    load_config(model_folder(model, weights=False))  # refuse a model before downloading its weights
    resolved = agreed(settings, sum(each.parallel.ranks for each in workers_on_one_host(settings)))

    stop.defer()
    with ExitStack() as cleanup:
        state = cleanup.enter_context(closing(open_store(settings.state, model, settings.http.port)))
        if not endpoint:  # no worker of an earlier launch can join
            state.forget_workers()
        if trace:  # only now, so that a launch that is refused leaves the last trace alone
            prepare_trace(trace, afresh=True)
        sockets = cleanup.enter_context(socket_folder())
        endpoint = endpoint or f"ipc://{sockets}/router"
        resolved = resolved.replace(port=listener.getsockname()[1], weights_dir=state.weights_dir)
        workers = Supervisor(workers_on_one_host(resolved.replace(router=endpoint)), sockets)
        cleanup.callback(workers.stop)

        from baton.launch.frontend import run_frontend  # slow, so it waits until the workers are on their way

        as_named = replace(resolved, model=settings.model, speculation=settings.speculation)
        uvloop.run(run_frontend(as_named, Path(resolved.model.model_path), placeholder, endpoint, state, stop, workers))
