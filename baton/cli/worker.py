"""`baton worker`: one worker that serves one router or several."""

import os
from collections.abc import Mapping

from baton.launch.network import checked_endpoint
from baton.options import parse_options
from baton.options.gpus import settings_for_this_host
from baton.options.option import HTTP_KEYS, SETTINGS
from disagg.sockets.lookup import MOST_ROUTERS
from disagg.workers.processes import run_worker
from engine.errors import LaunchError
from engine.settings import Settings
from engine.trace.file import prepare_trace

# A shared config may name key files that only the router has.
_ROUTER_KEYS = [each for each in SETTINGS if each.name.removesuffix("_file") in HTTP_KEYS]


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> Settings:
    return settings_for_this_host(parse_options("worker", arguments, SETTINGS, environment, unused=_ROUTER_KEYS))


def _routers(settings: Settings) -> list[str]:
    given = (settings.fleet.router or "").split(",")
    checked = [checked_endpoint(settings.replace(router=each.strip() or None).fleet, "router") for each in given]
    if len(distinct := list(dict.fromkeys(checked))) > MOST_ROUTERS:
        raise LaunchError(f"--router names {len(distinct)} routers; the limit is {MOST_ROUTERS}")
    return distinct


def run(arguments: list[str]) -> None:
    settings = parse(arguments)
    settings = settings.replace(router=",".join(_routers(settings)))
    if settings.observability.profile:
        prepare_trace(settings.observability.profile, afresh=False)
    run_worker(settings, launcher=os.environ)
