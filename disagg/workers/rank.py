"""Sets one rank up: its engine, its group and its sockets."""

import gc
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from msgspec import structs

from disagg import wire
from disagg.clock import WatchClock
from disagg.sockets.transport import Listener, Sockets
from disagg.tiers.interface import Tier
from disagg.tiers.launch import open_tiers
from disagg.tiers.tiers import attach_tiers
from disagg.transfer.links import SocketLinks
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import WeightStore
from disagg.workers.adapters import AdapterShelf
from disagg.workers.backend import check_backend, followers_answer, open_fabric
from disagg.workers.health import Health
from disagg.workers.idle import GroupSleeper, IdleSleeper
from disagg.workers.places import Place, new_worker_id
from disagg.workers.routers import Routers
from disagg.workers.worker import Worker
from engine.errors import LaunchError
from engine.parts.routing_layout import RoutingLayout
from engine.settings import Settings
from engine.weights.files import tokenizer_digest

if TYPE_CHECKING:
    from engine.assemble import Engine
    from engine.parallel.rendezvous import Rendezvous


def run_rank(settings: Settings, place: Place) -> None:
    """Serve until interrupted. Raises LaunchError."""
    fleet, parallel = settings.fleet, settings.parallel
    check_backend(fleet)
    rendezvous = None if place.worker else _meet(parallel.group_size, place)
    if rendezvous:
        place = replace(place, worker=rendezvous.exchange("worker", new_worker_id(settings))[0])
    follows = place.rank % parallel.group_size > 0 and not parallel.pools_tokens
    name, voters = f"{place.worker}.{place.rank}", parallel.dp_size if parallel.pools_tokens else 1
    role, host, release = fleet.disaggregation_mode, socket.gethostname(), version("baton-serve")
    info = wire.RankInfo(place.worker, place.worker_pid, role, place.rank, (os.getpid(),), voters, host, release)
    health = Health(fleet, name)
    with ExitStack() as cleanup:
        own_port = replace(fleet, kv_port=fleet.kv_port and fleet.kv_port + place.local_rank)
        sockets = cleanup.enter_context(closing(Sockets(own_port, name)))
        routers = None if follows else Routers(sockets, WatchClock(), fleet.worker_timeout, health.note)
        if routers:
            sockets.facing_routers()  # its listener will need this, when its group can no longer wait

        def progress(fraction: float) -> None:
            if routers:
                routers.announce(wire.Loading(info, fraction))

        progress(0.0)  # before torch, which takes seconds to import
        gc.disable()  # collections would be a tenth of that time
        from engine.assemble import assemble
        from engine.parallel.group import RankGroup
        from engine.parallel.tensor_parallel import follow

        gc.freeze()
        gc.enable()
        rendezvous = rendezvous or _meet(parallel.group_size, place)
        keep_alive = routers.keep_alive if routers else lambda progress: None
        group = RankGroup(rendezvous, fleet.worker_timeout, keep_alive) if rendezvous else None
        try:
            kv_listener = None if follows else sockets.listen()  # a taken port should not wait for the weights
            tiers = [] if follows else open_tiers(settings.cache, fleet.worker_timeout, cleanup)
            own_gpu = settings.replace(base_gpu_id=settings.compute.base_gpu_id + place.local_rank)
            engine = assemble(own_gpu, progress, group=group, name=name, keep_alive=keep_alive)
            cleanup.callback(engine.close)
        except LaunchError as error:
            if rendezvous:
                rendezvous.give_up(str(error))
            raise
        gc.freeze()  # or each full collection walks all of torch, in the middle of a step
        try:
            if group:
                pids = group.connect(engine.device, engine.progress, _traits(settings, engine))
                if follows:
                    health.leave_to_leader()
                    answer = followers_answer(settings, engine.executor, group.rank, cleanup)
                    follow(engine.executor, engine.weights, group, answer)
                elif not parallel.pools_tokens:
                    info = structs.replace(info, pids=pids)
            assert routers and kv_listener
            advanced = (group or engine).progress
            worker = _worker(settings, info, engine, routers, sockets, kv_listener, tiers, advanced, cleanup)
            if group and parallel.pools_tokens:
                listener = sockets.listen(".wake")
                endpoints = group.rendezvous.exchange("wake", listener.endpoint)
                others = [sockets.dial(each) for each in endpoints if each != listener.endpoint]
                worker.run(GroupSleeper(sockets, listener, others, lambda: group.votes, worker.links.counters))
            else:
                worker.run(IdleSleeper(sockets))
        except KeyboardInterrupt:
            if routers:
                routers.leave()
            raise
        except Exception as error:
            if reason := error if isinstance(error, wire.Refused) else group and group.failure:
                raise LaunchError(str(reason)) from None
            raise


def _meet(size: int, place: Place) -> "Rendezvous | None":
    from engine.parallel.rendezvous import Rendezvous

    return Rendezvous(place.address, place.rank % size, size) if place.address else None


def _traits(settings: Settings, engine: "Engine") -> dict[str, object]:
    """What the ranks of a group must have in common, and on several hosts may not."""
    role = settings.fleet.disaggregation_mode
    return {
        **{name.replace("_", " "): value for name, value in structs.asdict(engine.weights.identity).items()},
        "limits": replace(engine.limits, pooled_rank=0),
        "--speculative-cache-megabytes": settings.speculation.speculative_cache_megabytes,  # it decides their drafts
        "transfer back end": settings.fleet.disaggregation_transfer_backend,
        "flags": (role, settings.parallel.pools_tokens, settings.schedule.disable_overlap_schedule),
    }


def _worker(
    settings: Settings,
    info: wire.RankInfo,
    engine: "Engine",
    routers: Routers,
    sockets: Sockets,
    listener: Listener,
    tiers: list[Tier],
    progress: Callable[[], int],
    cleanup: ExitStack,
) -> Worker:
    from engine.grammar.compiler import GrammarCompiler

    vocab_size, weights, store = engine.config.vocab_size, engine.weights, WeightStore(settings.state.weights_dir)
    fabric = open_fabric(settings, engine.executor, cleanup)
    links = SocketLinks(settings.fleet, sockets, listener, engine.scheduler, engine.executor, vocab_size, fabric=fabric)
    compiler = cleanup.enter_context(closing(GrammarCompiler(engine.folder, vocab_size)))
    download = partial(
        Download,
        store=store,
        send=routers.ask_for_weights,
        examine=weights.examine,
        timeout=settings.fleet.worker_timeout,
        check_memory=engine.check_memory,
    )
    registration = wire.Register(
        session=0,
        info=info,
        identity=weights.identity,
        tokenizer=tokenizer_digest(engine.folder),
        vocab_size=vocab_size,
        context_length=engine.limits.context_length,
        stats=wire.Stats(),
        kv_endpoint=links.endpoint,
        tensor_shapes=weights.shapes,
        drafter_tensors=weights.drafter_tensors,
        takes_adapters=True,
    )
    below = attach_tiers(tiers, engine.scheduler, engine.executor, settings.fleet.worker_timeout)
    shelf = AdapterShelf(partial(download, examine=engine.adapters.open), engine.adapters.close)
    cleanup.callback(shelf.close)
    worker = Worker(
        registration,
        engine,
        routers,
        links,
        progress,
        compiler.matcher,
        download,
        shelf,
        partial(read_chunk, store),
        below,
        has_experts=RoutingLayout.of(engine.config) is not None,
    )
    cleanup.callback(worker.reconciler.close)
    return worker
