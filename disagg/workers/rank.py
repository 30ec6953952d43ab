"""Sets one rank up: its engine, its team and its sockets."""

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
from disagg.transfer.sender import Supplier
from disagg.weights.download import Download, read_chunk
from disagg.weights.store import WeightStore
from disagg.workers.admission import Admission
from disagg.workers.health import Health
from disagg.workers.idle import Doorbell, Sleeper
from disagg.workers.places import Place, new_worker_id
from disagg.workers.reconciler import Follower
from disagg.workers.worker import Worker
from engine.errors import LaunchError
from engine.settings import Settings
from engine.weights.files import tokenizer_digest

if TYPE_CHECKING:
    from engine.assemble import Engine
    from engine.parallel.group import Team

_FAREWELL_MILLISECONDS = 200


def run_rank(settings: Settings, place: Place) -> None:
    """Serve until interrupted. Raises LaunchError."""
    team = None if place.worker else _join_team(settings, place)
    if team:
        place = replace(place, worker=team.rendezvous.exchange("worker", new_worker_id(settings))[0])
    follows = place.rank % settings.team_size > 0 and not settings.pools_tokens
    name = f"{place.worker}.{place.rank}"
    voters = settings.dp_size if settings.pools_tokens else 1
    seat = wire.Seat(place.worker, place.worker_pid, settings.disaggregation_mode, place.rank, (os.getpid(),), voters)
    health = Health(settings, name)
    with contextlib.ExitStack() as cleanup:
        context = open_context(settings)
        cleanup.callback(context.destroy)
        router = None if follows else Dialer(context, settings.router or "", name)

        def progress(fraction: float) -> None:
            if router:
                router.send(wire.Loading(seat, fraction))

        progress(0.0)  # before torch, which takes seconds to import
        gc.disable()  # collections would be a tenth of that time
        from engine.assemble import assemble
        from engine.parallel.tensor_parallel import follow
        from engine.trace.probes import trace_engine

        gc.freeze()
        gc.enable()
        team = team or _join_team(settings, place)
        try:
            engine = assemble(
                replace(settings, base_gpu_id=settings.base_gpu_id + place.local_rank), progress, team=team
            )
        except LaunchError as error:
            if team:
                team.rendezvous.give_up(str(error))
            raise
        cleanup.callback(engine.device.close)
        tracer = cleanup.enter_context(trace_engine(engine, settings, name)) if settings.profile else None
        gc.freeze()  # or each full collection walks all of torch, in the middle of a step
        sleeper = Sleeper()
        try:
            if team:
                pids = team.connect(engine.progress, _traits(settings, engine))
                if not router:
                    health.leave_to_leader()
                    if tracer:
                        tracer.time_waits(team, "broadcast", "await leader")
                    follow(engine.executor, engine.weights, team)
                elif settings.pools_tokens:
                    sleeper = _doorbell(settings, team, context, name)
                else:
                    seat = wire.Seat(place.worker, place.worker_pid, seat.role, place.rank, pids)
            assert router
            worker = _worker(settings, seat, engine, router, _links(settings, engine, context, name), cleanup)
            if team:
                worker.progress, team.while_host_waits = team.progress, worker.report_waiting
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
            if reason := error if isinstance(error, wire.Refused) else team and team.failure:
                raise LaunchError(str(reason)) from None
            raise


def _join_team(settings: Settings, place: Place) -> "Team | None":
    from engine.parallel.group import Team

    size = settings.team_size
    return Team(place.rank % size, size, place.meeting, settings.worker_timeout) if place.meeting else None


def _traits(settings: Settings, engine: "Engine") -> dict[str, object]:
    """What the ranks of a team must have in common, and on several hosts may not."""
    return {
        **{name.replace("_", " "): value for name, value in asdict(engine.weights.identity).items()},
        "limits": replace(engine.limits, pooled_rank=0),
        "flags": (settings.disaggregation_mode, settings.pools_tokens, settings.disable_overlap_schedule),
    }


def _doorbell(settings: Settings, team: "Team", context: zmq.Context[Any], name: str) -> Doorbell:
    bell = Listener(context, endpoint_beside(settings.router or "", f"{name}.bell"))
    others = [each for each in team.rendezvous.exchange("bell", bell.endpoint) if each != bell.endpoint]
    return Doorbell(bell, [Dialer(context, each, name) for each in others], lambda: team.votes)


def _worker(
    settings: Settings, seat: wire.Seat, engine: "Engine", router: Dialer, links: KvLinks, cleanup: contextlib.ExitStack
) -> Worker:
    from engine.grammar.compiler import GrammarCompiler

    vocab_size, weights = engine.config.vocab_size, engine.weights
    clock, store = WatchClock(), WeightStore(settings.weights_dir)
    compiler = GrammarCompiler(engine.folder, vocab_size)
    cleanup.callback(compiler.close)
    download = partial(
        Download, store=store, send=router.send, examine=weights.examine, timeout=settings.worker_timeout
    )
    follower = Follower(engine.scheduler, download)
    cleanup.callback(follower.close)
    registration = wire.Register(
        session=0,
        seat=seat,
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
        registration, engine, admission, follower, router, links, partial(read_chunk, store), engine.progress, clock
    )


def _links(settings: Settings, engine: "Engine", context: zmq.Context[Any], name: str) -> KvLinks:
    if settings.disaggregation_mode == "decode":
        return DecodeLinks(partial(Dialer, context, name=name), settings, engine.scheduler, engine.executor)
    if settings.disaggregation_mode == "prefill":
        listener = Listener(context, endpoint_beside(settings.router or "", name))
        timeout, vocab_size = settings.worker_timeout, engine.config.vocab_size
        return PrefillLinks(listener, Supplier(engine.scheduler, engine.executor, listener.send, vocab_size, timeout))
    return KvLinks()


def endpoint_beside(router: str, name: str) -> str:
    """Where a rank listens for others: in the router's folder, or on a free port of the address that faces it."""
    return f"{router}.{name}" if router.startswith("ipc://") else f"{router.rpartition(':')[0]}:*"
