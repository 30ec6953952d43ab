"""`baton serve`: the router in this process, and each worker in a child."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, closing

from baton.console import start_logging
from baton.launch.network import checked_endpoint, listen
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.options import parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import SETTINGS
from disagg.routing.state_folder import open_store
from disagg.sockets.folder import socket_folder
from disagg.workers.topology import workers_on_one_host
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.machine.memory import available_memory
from engine.settings import Settings
from engine.trace.file import prepare_trace
from engine.weights.files import draft_folder, model_folder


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
    if settings.observability.profile:
        prepare_trace(settings.observability.profile, afresh=False)
    load_config(model_folder(settings.model.model_path, weights=False))  # refuse a model before downloading its weights
    folder = model_folder(settings.model.model_path)
    draft = settings.speculation.speculative_draft_model_path and str(
        draft_folder(settings.speculation.speculative_draft_model_path)
    )

    stop.defer()
    with ExitStack() as cleanup:
        state = cleanup.enter_context(
            closing(open_store(settings.state, settings.model.model_path, settings.http.port))
        )
        if not endpoint:  # no worker of an earlier launch can join
            state.forget_workers()
        if settings.observability.profile:  # only now, so that a launch that is refused leaves the last trace alone
            prepare_trace(settings.observability.profile, afresh=True)
        sockets = cleanup.enter_context(socket_folder())
        workers = Supervisor(sockets)
        cleanup.callback(workers.stop)
        endpoint = endpoint or f"ipc://{sockets}/router"
        settings = settings.replace(
            port=listener.getsockname()[1],
            weights_dir=state.weights_dir,
            host_memory=settings.parallel.host_memory
            or available_memory() / 2**30,  # measured before any worker takes some
            workers_per_host=max(
                settings.parallel.workers_per_host, sum(each.parallel.ranks for each in workers_on_one_host(settings))
            ),
        )
        resolved = settings.replace(model_path=str(folder), speculative_draft_model_path=draft, router=endpoint)
        for each in workers_on_one_host(resolved):
            workers.start(each)

        from baton.launch.frontend import run_frontend  # slow, so it waits until the workers are on their way

        run_frontend(settings, folder, placeholder, endpoint, state, stop, workers)
