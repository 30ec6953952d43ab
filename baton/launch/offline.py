"""Runs a fleet for one job, with no port. `LLM` and `baton run-batch` share it."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import uvloop

from baton.launch.signals import StopSignal
from baton.launch.workers import Launch, settings_for_serve, start_workers
from baton.options import Given
from disagg.logs import start_logging
from disagg.routing.fleet import HOLD_SECONDS, Overloaded, Unavailable
from engine.settings import HttpSettings, Settings

if TYPE_CHECKING:
    from server.service import Service

# They are accepted and ignored, so that a server's config file or variables will do, and its state is left alone.
SERVER_ONLY = frozenset(
    {*(each.name for each in fields(HttpSettings)), "worker_endpoint", "state_store", "fresh", "otlp_traces_endpoint"}
)
_POLL_SECONDS = 0.005


def offline_settings(given: Given) -> Settings:
    return settings_for_serve(given.without(SERVER_ONLY).with_defaults({"log_level": "warning"}))


def run_offline(
    settings: Settings,
    stop: StopSignal,
    show: Callable[[float], object],
    job: Callable[["Service", Launch], Coroutine[Any, Any, None]],
) -> None:
    """Until the job ends or a signal cancels it. `show` is told how far the launch has got. Raises LaunchError."""
    start_logging(settings.observability.log_level, "router")
    with start_workers(settings, stop, None, None) as launch:
        from baton.launch.service import await_workers, open_service, supervise  # once the workers are on their way

        async def run() -> None:
            async with open_service(launch) as service:
                if await await_workers(service, launch.workers, stop, show):
                    task = asyncio.create_task(job(service, launch))
                    try:
                        await supervise(service, launch.workers, until=lambda: stop.received or task.done())
                    finally:
                        task.cancel()  # first, or it would take the requests that closing aborts for replies
                        await asyncio.wait([task])
                    if not task.cancelled():
                        task.result()

        uvloop.run(run())


async def wait_for_room(service: "Service", places: int, tokens: int) -> None:
    """Where a client would get a 429 or a 503 and try again. Raises Unavailable if no worker comes back."""
    fleet, deadline = service.fleet, time.monotonic() + HOLD_SECONDS
    while True:
        if fleet.has_workers or fleet.control.holds_requests:
            deadline = time.monotonic() + HOLD_SECONDS
            try:
                return service.check_room(places, tokens)
            except Overloaded:
                if not (service.held_places or service.held_tokens):  # it can never fit, and will be refused
                    return None
        elif time.monotonic() > deadline:
            raise Unavailable(f"no worker has been ready for {HOLD_SECONDS:.0f} seconds")
        await asyncio.sleep(_POLL_SECONDS)
