"""`baton worker`: one worker that joins a router."""

import os
from collections.abc import Mapping

from baton.launch.network import checked_endpoint
from baton.options import parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import HTTP_KEYS, SETTINGS
from disagg.workers.processes import run_worker
from engine.settings import Settings
from engine.trace.file import prepare_trace

# A shared config may name key files that only the router has.
_ROUTER_KEYS = [each for each in SETTINGS if each.name.removesuffix("_file") in HTTP_KEYS]


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    return settings_for_this_host(parse_options("worker", arguments, SETTINGS, environment, unused=_ROUTER_KEYS))


def run(arguments: list[str]) -> None:
    settings = parse(arguments)
    settings = settings.replace(router=checked_endpoint(settings.fleet, "router"))
    if settings.observability.profile:
        prepare_trace(settings.observability.profile, afresh=False)
    run_worker(settings, launcher=os.environ)
