"""Sets one rank up: its engine, its group and its sockets."""

import contextlib
import gc
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import zmq
from msgspec.structs import asdict

from disagg import wire
from disagg.clock import WatchClock
from disagg.sockets.transport import Dialer, Listener, open_context
from disagg.transfer.links import DecodeLinks, KvLinks, PrefillLinks
from disagg.transfer.sender import KvSender
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import WeightStore
from disagg.workers.admission import Admission
from disagg.workers.health import Health
from disagg.workers.idle import GroupSleeper, IdleSleeper
from disagg.workers.places import Place, new_worker_id
from disagg.workers.reconciler import Reconciler
from disagg.workers.worker import Worker
from engine.errors import LaunchError
from engine.settings import Settings
from engine.weights.files import tokenizer_digest

if TYPE_CHECKING:
    from engine.assemble import Engine
    from engine.parallel.group import RankGroup

_FAREWELL_MILLISECONDS = 200


def run_rank(settings: Settings, place: Place) -> None:
    """Serve until interrupted. Raises LaunchError."""
    group = None if place.worker else _join_group(settings, place)
    if group:
        place = replace(place, worker=group.rendezvous.exchange("worker", new_worker_id(settings))[0])
    follows = place.rank % settings.parallel.group_size > 0 and not settings.parallel.pools_tokens
    name = f"{place.worker}.{place.rank}"
    voters = settings.parallel.dp_size if settings.parallel.pools_tokens else 1
    info = wire.RankInfo(
        place.worker, place.worker_pid, settings.fleet.disaggregation_mode, place.rank, (os.getpid(),), voters
    )
    health = Health(settings.fleet, name)
    with contextlib.ExitStack() as cleanup:
        context = open_context(settings.fleet)
        cleanup.callback(context.destroy)
        router = None if follows else Dialer(context, settings.fleet.router or "", name)

        def progress(fraction: float) -> None:
            if router:
                router.send(wire.Loading(info, fraction))

        progress(0.0)  # before torch, which takes seconds to import
        gc.disable()  # collections would be a tenth of that time
        from engine.assemble import assemble
        from engine.parallel.tensor_parallel import follow
        from engine.trace.probes import trace_engine

        gc.freeze()
        gc.enable()
        group = group or _join_group(settings, place)
        try:
            engine = assemble(
                settings.replace(base_gpu_id=settings.compute.base_gpu_id + place.local_rank), progress, group=group
            )
        except LaunchError as error:
            if group:
                group.rendezvous.give_up(str(error))
            raise
        cleanup.callback(engine.device.close)
        tracer = (
            cleanup.enter_context(trace_engine(engine, settings.observability, name))
            if settings.observability.profile
            else None
        )
        gc.freeze()  # or each full collection walks all of torch, in the middle of a step
        sleeper = IdleSleeper()
        try:
            if group:
                pids = group.connect(engine.progress, _traits(settings, engine))
                if not router:
                    health.leave_to_leader()
                    if tracer:
                        tracer.time_waits(group, "broadcast", "await leader")
                    follow(engine.executor, engine.weights, group)
                elif settings.parallel.pools_tokens:
                    sleeper = _group_sleeper(settings, group, context, name)
                else:
                    info = wire.RankInfo(place.worker, place.worker_pid, info.role, place.rank, pids)
            assert router
            worker = _worker(settings, info, engine, router, _links(settings, engine, context, name), cleanup)
            if group:
                worker.progress, group.while_host_waits = group.progress, worker.report_waiting
            worker.on_report = health.note
            if tracer:
                tracer.time_calls(worker, "_exchange", "sockets")
                tracer.time_waits(sleeper, "sleep", "sleep")
            worker.run(sleeper)
        except KeyboardInterrupt:
            if router:
                router.send(wire.Leaving())
                router.socket.close(linger=_FAREWELL_MILLISECONDS)
            raise
        except Exception as error:
            if reason := error if isinstance(error, wire.Refused) else group and group.failure:
                raise LaunchError(str(reason)) from None
            raise


def _join_group(settings: Settings, place: Place) -> "RankGroup | None":
    from engine.parallel.group import RankGroup

    size = settings.parallel.group_size
    return RankGroup(place.rank % size, size, place.address, settings.fleet.worker_timeout) if place.address else None


def _traits(settings: Settings, engine: "Engine") -> dict[str, object]:
    """What the ranks of a group must have in common, and on several hosts may not."""
    return {
        **{name.replace("_", " "): value for name, value in asdict(engine.weights.identity).items()},
        "limits": replace(engine.limits, pooled_rank=0),
        "flags": (
            settings.fleet.disaggregation_mode,
            settings.parallel.pools_tokens,
            settings.schedule.disable_overlap_schedule,
        ),
    }


def _group_sleeper(settings: Settings, group: "RankGroup", context: zmq.Context[Any], name: str) -> GroupSleeper:
    listener = Listener(context, endpoint_beside(settings.fleet.router or "", f"{name}.wake"))
    others = [each for each in group.rendezvous.exchange("wake", listener.endpoint) if each != listener.endpoint]
    return GroupSleeper(listener, [Dialer(context, each, name) for each in others], lambda: group.votes)


def _worker(
    settings: Settings,
    info: wire.RankInfo,
    engine: "Engine",
    router: Dialer,
    links: KvLinks,
    cleanup: contextlib.ExitStack,
) -> Worker:
    from engine.grammar.compiler import GrammarCompiler

    vocab_size, weights = engine.config.vocab_size, engine.weights
    clock, store = WatchClock(), WeightStore(settings.state.weights_dir)
    compiler = GrammarCompiler(engine.folder, vocab_size)
    cleanup.callback(compiler.close)
    download = partial(
        Download, store=store, send=router.send, examine=weights.examine, timeout=settings.fleet.worker_timeout
    )
    reconciler = Reconciler(engine.scheduler, download)
    cleanup.callback(reconciler.close)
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
    )
    admission = Admission(engine.scheduler, compiler.matcher, vocab_size, clock)
    return Worker(
        registration, engine, admission, reconciler, router, links, partial(read_chunk, store), engine.progress, clock
    )


def _links(settings: Settings, engine: "Engine", context: zmq.Context[Any], name: str) -> KvLinks:
    if settings.fleet.disaggregation_mode == "decode":
        return DecodeLinks(partial(Dialer, context, name=name), settings.fleet, engine.scheduler, engine.executor)
    if settings.fleet.disaggregation_mode == "prefill":
        listener = Listener(context, endpoint_beside(settings.fleet.router or "", name))
        timeout, vocab_size = settings.fleet.worker_timeout, engine.config.vocab_size
        return PrefillLinks(listener, KvSender(engine.scheduler, engine.executor, listener.send, vocab_size, timeout))
    return KvLinks()


def endpoint_beside(router: str, name: str) -> str:
    """Where a rank listens for others: in the router's folder, or on a free port of the address that faces it."""
    return f"{router}.{name}" if router.startswith("ipc://") else f"{router.rpartition(':')[0]}:*"
