"""`baton serve`: the router in this process, and each worker in a child."""

import os
from collections.abc import Mapping

import uvloop

from baton.launch.network import checked_endpoint, listen
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.tls import tls_context
from baton.launch.workers import settings_for_serve, start_workers
from baton.options import parse_options
from baton.options.option import SETTINGS
from disagg.logs import start_logging
from engine.settings import Settings


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    return settings_for_serve(parse_options("serve", arguments, SETTINGS, environment))


def run(arguments: list[str]) -> None:
    stop = StopSignal()
    settings = parse(arguments)
    endpoint = settings.fleet.worker_endpoint and checked_endpoint(settings.fleet, "worker_endpoint")
    start_logging(settings.observability.log_level, "router")
    tls = tls_context(settings.http)
    listener = listen(settings.http.host, settings.http.port)
    placeholder = Placeholder(listener, tls)
    with start_workers(settings, stop, listener.getsockname()[1], endpoint) as launch:
        from baton.launch.frontend import run_frontend  # slow, so it waits until the workers are on their way

        uvloop.run(run_frontend(launch, placeholder, stop))
