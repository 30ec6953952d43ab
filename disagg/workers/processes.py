"""A worker as processes: itself if it is one rank, otherwise a parent whose ranks live and die together."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import wait

from disagg.logs import start_logging
from disagg.workers.places import Place, agreed, new_worker_id, place_under_torchrun, places_on_this_node
from disagg.workers.rank import run_rank
from disagg.workers.topology import ENGINE_MODULES, role_name
from engine.errors import LaunchError
from engine.process.child import Child, stop
from engine.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0


def run_worker(settings: Settings, launcher: Mapping[str, str] | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Raises LaunchError. `launcher` is an environment that torchrun may have set."""
    start_logging(settings.observability.log_level, f"{role_name(settings)}[{os.getpid()}]")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        if launcher and "TORCHELASTIC_RUN_ID" in launcher:
            settings, place = place_under_torchrun(settings, launcher, cleanup)
            try:
                run_rank(settings, place)
            except LaunchError as error:  # no parent of ours would kill a rank whose exit hangs on a broken collective
                log.error("%s", error)
                os._exit(1)
        elif settings.parallel.ranks == 1:
            run_rank(settings, Place(new_worker_id(settings), os.getpid()))
        else:
            _run_ranks(agreed(settings, settings.parallel.ranks // settings.parallel.nnodes), cleanup)


def _run_ranks(settings: Settings, cleanup: contextlib.ExitStack) -> None:
    ranks: list[Child] = []
    cleanup.callback(stop, ranks)
    for place, listeners in places_on_this_node(settings, cleanup):
        name, target = f"rank {place.rank}", f"{__name__}:_be_a_rank"
        ranks.append(Child(name, target, settings, place, sockets=listeners, preload=ENGINE_MODULES))
    try:
        while not (ended := next(filter(Child.has_ended, ranks), None)):
            wait(ranks)  # type: ignore[arg-type]  # anything with a fileno will do
    except KeyboardInterrupt:  # let them tell the router that this is no crash
        stop(ranks, _GRACE_SECONDS)
        raise
    if ended.traceback:
        log.error("%s failed\n%s", ended.name, ended.traceback)
    raise LaunchError(f"{ended.name}: {ended.cause}")


def _be_a_rank(settings: Settings, place: Place, listener: socket.socket | None = None) -> None:
    start_logging(settings.observability.log_level, f"{place.worker or role_name(settings)}.{place.rank}")
    if listener and place.address:
        place = replace(place, address=replace(place.address, listener=listener.detach()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_rank(settings, place)
    except KeyboardInterrupt:
        raise LaunchError("it was told to stop") from None
