"""Which ranks of a worker run here, and where they meet the others: on one host, with --nnodes, or under torchrun."""

import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from disagg.sockets.transport import host_and_port
from engine.errors import LaunchError
from engine.parallel.address import Meeting, listen_for_ranks
from engine.settings import Settings


@dataclass(frozen=True)
class Place:
    """A rank's place in its worker."""

    worker: str  # empty if its ranks have no common parent, and must agree on an id
    worker_pid: int
    rank: int = 0
    local_rank: int = 0  # among those on this host
    meeting: Meeting | None = None  # of its team, if it has one


def new_worker_id(settings: Settings) -> str:
    return f"{settings.disaggregation_mode}-{secrets.token_hex(4)}"


def places_on_this_node(settings: Settings, cleanup: ExitStack) -> list[Place]:
    count, spans_hosts = settings.ranks // settings.nnodes, settings.nnodes > 1
    worker = "" if spans_hosts else new_worker_id(settings)
    meeting = Meeting(*_address(settings.dist_init_addr or ""), spans_hosts=True) if spans_hosts else None
    places = []
    for local_rank in range(count):
        rank = settings.node_rank * count + local_rank
        if settings.team_size > 1 and rank % settings.team_size == 0:
            meeting = _hosted(meeting if meeting and spans_hosts else Meeting("127.0.0.1", 0), cleanup)
        elif meeting:
            meeting = replace(meeting, listener=None)
        places.append(Place(worker, os.getpid(), rank, local_rank, meeting))
    return places


def place_under_torchrun(
    settings: Settings, variables: Mapping[str, str], cleanup: ExitStack
) -> tuple[Settings, Place]:
    """Each process is one rank. If the flags ask for no team, each is a worker of its own."""
    rank, size, local_rank, local_size = (
        int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    settings = replace(settings, workers_per_host=max(settings.workers_per_host, local_size))
    if settings.ranks == 1:
        return settings, Place(new_worker_id(settings), os.getpid(), 0, local_rank)
    if (settings.ranks, settings.team_size) != (size, size):
        raise LaunchError(
            f"torchrun started {size} ranks: give --tp-size {size}, or --dp-size {size} --enable-dp-attention"
        )
    life = f"baton/{variables['TORCHELASTIC_RESTART_COUNT']}"
    meeting = Meeting(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), size > local_size, prefix=life)
    if rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        meeting = _hosted(meeting, cleanup)
    return replace(settings, nnodes=size // local_size, node_rank=0), Place("", os.getpid(), rank, local_rank, meeting)


def _hosted(meeting: Meeting, cleanup: ExitStack) -> Meeting:
    listener = cleanup.enter_context(listen_for_ranks(meeting.host, meeting.port))
    return replace(meeting, port=listener.getsockname()[1], listener=listener.fileno())


def _address(text: str) -> tuple[str, int]:
    host, port = host_and_port(text)
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise LaunchError(f"--nnodes needs --dist-init-addr HOST:PORT, an address of node 0; got {text!r}")
    return host, int(port)
