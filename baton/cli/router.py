"""`baton router`: the front end alone. It needs the model's tokenizer, but not its weights."""

import logging
import os
from collections.abc import Mapping
from contextlib import closing

import uvloop

from baton.launch.network import checked_endpoint, listen
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.launch.supervisor import Supervisor
from baton.launch.tls import tls_context
from baton.launch.workers import Launch
from baton.options import parse_options
from baton.options.option import SETTINGS
from disagg.logs import start_logging
from disagg.routing.state_folder import open_store
from engine.settings import Settings
from engine.weights.files import model_folder

log = logging.getLogger(__name__)


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    return parse_options("router", arguments, SETTINGS, environment).settings()


def run(arguments: list[str]) -> None:
    stop = StopSignal()
    settings = parse(arguments)
    endpoint = checked_endpoint(settings.fleet, "worker_endpoint")
    start_logging(settings.observability.log_level, "router")
    if settings.observability.profile:  # no error, since the workers may share this config
        log.warning("a router writes no trace: --profile is for `baton worker` and `baton serve`")
    tls = tls_context(settings.http)
    listener = listen(settings.http.host, settings.http.port)
    placeholder = Placeholder(listener, tls)
    folder = model_folder(settings.model.model_path, weights=False)

    from baton.launch.frontend import run_frontend  # slow, so --help and mistakes do not wait for it

    stop.defer()
    with closing(open_store(settings.state, settings.model.model_path, settings.http.port)) as state:
        if state.lost_weights:
            log.warning("serving nothing until a worker joins that has the weights: %s", state.lost_weights)
        settings = settings.replace(port=listener.getsockname()[1])
        uvloop.run(run_frontend(Launch(settings, folder, endpoint, state, Supervisor()), placeholder, stop))
