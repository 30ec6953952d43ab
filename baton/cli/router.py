"""`baton router`: the front end alone. It needs the model's tokenizer, but not its weights."""

import logging
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from baton.console import start_logging
from baton.launch.network import checked_endpoint, listen
from baton.launch.placeholder import Placeholder
from baton.launch.signals import StopSignal
from baton.options import parse_options
from baton.options.option import SETTINGS
from disagg.routing.file_store import open_store
from engine.settings import Settings
from engine.weights.files import model_folder

log = logging.getLogger(__name__)


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    return parse_options("router", arguments, SETTINGS, environment).build(Settings)


def run(arguments: list[str]) -> None:
    stop = StopSignal()
    settings = parse(arguments)
    endpoint = checked_endpoint(settings, "worker_endpoint")
    start_logging(settings.log_level, "router")
    if settings.profile:  # no error, since the workers may share this config
        log.warning("a router writes no trace: --profile is for `baton worker` and `baton serve`")
    listener = listen(settings.host, settings.port)
    placeholder = Placeholder(listener)
    folder = model_folder(settings.model_path, weights=False)

    from baton.launch.frontend import run_frontend  # slow, so --help and mistakes do not wait for it

    stop.defer()
    with closing(open_store(settings)) as state:
        if state.lost_weights:
            log.warning("serving nothing until a worker joins that has the weights: %s", state.lost_weights)
        settings = replace(settings, port=listener.getsockname()[1])
        run_frontend(settings, folder, placeholder, endpoint, state, stop, None)
