"""Which ranks of a worker run here, and where they meet the others: on one host, with --nnodes, or under torchrun."""

import os
import secrets
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from disagg.sockets.addresses import host_and_port
from engine.errors import LaunchError
from engine.limits import GIB
from engine.machine.memory import available_memory
from engine.parallel.address import RendezvousAddress, listen_for_ranks
from engine.settings import Settings
from engine.weights.files import draft_folder, model_folder


@dataclass(frozen=True)
class Place:
    """A rank's place in its worker."""

    worker: str  # empty if its ranks have no common parent, and must agree on an id
    worker_pid: int
    rank: int = 0
    local_rank: int = 0  # among those on this host
    address: RendezvousAddress | None = None  # of its group, if it has one


def new_worker_id(settings: Settings) -> str:
    return f"{settings.fleet.disaggregation_mode}-{secrets.token_hex(4)}"


def agreed(settings: Settings, ranks: int) -> Settings:
    """Settle once, before any starts, whatever so many ranks on this host could each see differently."""
    draft = settings.speculation.speculative_draft_model_path
    return settings.replace(
        model_path=str(model_folder(settings.model.model_path)),
        speculative_draft_model_path=draft and str(draft_folder(draft)),
        host_memory=settings.parallel.host_memory or available_memory() / GIB,
        workers_per_host=max(settings.parallel.workers_per_host, ranks),
    )


def places_on_this_node(settings: Settings, cleanup: ExitStack) -> list[tuple[Place, list[socket.socket]]]:
    """Each with the listener of its group's store, if it is the rank that serves it."""
    parallel = settings.parallel
    count, spans_hosts = parallel.ranks // parallel.nnodes, parallel.nnodes > 1
    worker = "" if spans_hosts else new_worker_id(settings)
    address = _node_zero(parallel.dist_init_addr or "") if spans_hosts else None
    places = []
    for local_rank in range(count):
        rank, listeners = parallel.node_rank * count + local_rank, []
        if parallel.group_size > 1 and rank % parallel.group_size == 0:
            address = address if address and spans_hosts else RendezvousAddress("127.0.0.1", 0)
            listeners = [cleanup.enter_context(listen_for_ranks(address.host, address.port))]
            address = replace(address, port=listeners[0].getsockname()[1])
        places.append((Place(worker, os.getpid(), rank, local_rank, address), listeners))
    return places


def place_under_torchrun(
    settings: Settings, variables: Mapping[str, str], cleanup: ExitStack
) -> tuple[Settings, Place]:
    """Each process is one rank. If the flags ask for no group, each is a worker of its own."""
    rank, size, local_rank, local_size = (
        int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    settings = settings.replace(workers_per_host=max(settings.parallel.workers_per_host, local_size))
    if settings.parallel.ranks == 1:
        return settings, Place(new_worker_id(settings), os.getpid(), 0, local_rank)
    if (settings.parallel.ranks, settings.parallel.group_size) != (size, size):
        raise LaunchError(
            f"torchrun started {size} ranks: give --tp-size {size}, or --dp-size {size} --enable-dp-attention"
        )
    life = f"baton/{variables['TORCHELASTIC_RESTART_COUNT']}"
    address = RendezvousAddress(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), size > local_size, prefix=life)
    if rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        listener = cleanup.enter_context(listen_for_ranks(address.host, address.port))
        address = replace(address, listener=listener.fileno())
    return settings.replace(nnodes=size // local_size, node_rank=0), Place("", os.getpid(), rank, local_rank, address)


def _node_zero(text: str) -> RendezvousAddress:
    host, port = host_and_port(text)
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise LaunchError(f"--nnodes needs --dist-init-addr HOST:PORT, an address of node 0; got {text!r}")
    return RendezvousAddress(host, int(port), spans_hosts=True)
