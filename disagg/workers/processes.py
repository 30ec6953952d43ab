"""A worker as processes: itself if it is one rank, otherwise a parent whose ranks live and die together."""

import contextlib
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

import msgspec
import psutil

from disagg.lifeline import Parent, last_words
from disagg.workers.places import Place, new_worker_id, place_under_torchrun, places_on_this_node
from disagg.workers.rank import run_rank
from engine.errors import LaunchError
from engine.limits import GIB
from engine.machine.memory import available_memory
from engine.settings import Settings
from engine.weights.files import draft_folder, model_folder

_GRACE_SECONDS = 2.0


def run_worker(settings: Settings, launcher: Mapping[str, str] | None = None) -> None:
    """Serve until SIGTERM or SIGINT. Raises LaunchError. `launcher` is an environment that torchrun may have set."""
    if not settings.fleet.router:
        raise LaunchError("a worker needs --router, the router's worker endpoint")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        if launcher and "TORCHELASTIC_RUN_ID" in launcher:
            _run_alone(*place_under_torchrun(settings, launcher, cleanup))
        elif settings.parallel.ranks == 1:
            run_rank(settings, Place(new_worker_id(settings), os.getpid()))
        else:
            _run_ranks(_agreed(settings), places_on_this_node(settings, cleanup))


def _run_alone(settings: Settings, place: Place) -> None:
    """No parent of ours would kill a rank whose exit hangs on a broken collective."""
    try:
        run_rank(settings, place)
    except LaunchError as error:
        logging.getLogger("disagg").error("%s", error)
        os._exit(1)


def _agreed(settings: Settings) -> Settings:
    """Settle once whatever the ranks could each see differently."""
    draft = settings.speculation.speculative_draft_model_path
    return settings.replace(
        model_path=str(model_folder(settings.model.model_path)),
        speculative_draft_model_path=draft and str(draft_folder(draft)),
        host_memory=settings.parallel.host_memory or available_memory() / GIB,
        workers_per_host=max(settings.parallel.workers_per_host, settings.parallel.ranks // settings.parallel.nnodes),
    )


def _run_ranks(settings: Settings, places: list[Place]) -> None:
    with contextlib.ExitStack() as cleanup:
        links: list[socket.socket] = []
        processes: list[subprocess.Popen[bytes]] = []
        cleanup.callback(_end, processes, links)
        for place in places:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                listener = [place.address.listener] if place.address and place.address.listener is not None else []
                process = subprocess.Popen(command, pass_fds=[theirs.fileno(), *listener], process_group=0)
            processes.append(process)
            links.append(ours)
            ours.sendall(msgspec.json.encode([settings, place]) + b"\n")
        try:
            ended = select.select(links, [], [])[0][0]
        except KeyboardInterrupt:  # let them tell the router that this is no crash
            for process in processes:
                process.terminate()
            psutil.wait_procs([psutil.Process(each.pid) for each in processes if each.poll() is None], _GRACE_SECONDS)
            raise
        raise LaunchError(f"rank {places[links.index(ended)].rank}: {last_words(ended) or 'its process has died'}")


def _end(processes: list[subprocess.Popen[bytes]], links: list[socket.socket]) -> None:
    for process in processes:
        process.kill()  # a wedged or stopped rank would ignore anything less
    for process, link in zip(processes, links, strict=False):
        process.wait()
        link.close()


def _be_a_rank(parent: Parent) -> None:
    """The parent sends one line, and hears back only why this rank ended."""
    settings, place = msgspec.json.decode(parent.next_line(), type=tuple[Settings, Place])
    layout = f"%(asctime)s %(levelname)s {place.worker or settings.fleet.disaggregation_mode}.{place.rank}: %(message)s"
    logging.basicConfig(format=layout)
    for package in ("engine", "disagg"):
        logging.getLogger(package).setLevel(settings.observability.log_level.upper())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_rank(settings, place)
    except KeyboardInterrupt:
        parent.say_last_words("it was told to stop")
    except Exception as error:
        if not isinstance(error, LaunchError):
            logging.getLogger("disagg").exception("the rank failed")
        parent.say_last_words(str(error).partition("\n")[0])


if __name__ == "__main__":
    _be_a_rank(Parent(sys.argv[1]))
