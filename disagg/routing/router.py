"""The router's side of the fleet, on asyncio: the socket, the clock, and streams to await."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence

from disagg import wire
from disagg.clock import WatchClock
from disagg.routing.control import Call, PauseMode
from disagg.routing.file_store import FileStore
from disagg.routing.fleet import ABORTED, Fleet, Overloaded, Unavailable
from disagg.routing.membership import Membership, WorkerStatus
from disagg.routing.record import Record, Submission
from disagg.sockets.transport import Listener, open_context
from disagg.weights.download import read_chunk
from disagg.weights.errors import UpdateFailed
from disagg.weights.served_copy import ServedCopy
from disagg.weights.store import Staged
from engine.request import Finish, RequestStats, SamplingParams, Token
from engine.settings import AdmissionSettings, FleetSettings

__all__ = ["COUNTER_HELP", "Overloaded", "PauseMode", "Router", "Stream", "Unavailable", "WorkerStatus"]

log = logging.getLogger(__name__)

COUNTER_HELP = {
    "baton_steps_total": "Forward passes committed.",
    "baton_prefill_tokens_total": "Tokens whose KV was computed outside decoding, on any worker.",
    "baton_remote_prefill_tokens_total": "Tokens that prefill workers computed for decode workers.",
    "baton_kv_transfer_bytes_total": "Bytes of KV pages that decode workers received.",
    "baton_kv_lent_bytes_total": "Bytes of KV pages that decode workers lent to prefill workers.",
    "baton_rebootstraps_total": "Requests retracted: for lack of pages, by a pause, or by a weight update.",
    "baton_failovers_total": "Requests moved off a lost or draining worker.",
    "baton_spec_draft_tokens_total": "Drafts verified.",
    "baton_spec_accepted_tokens_total": "Drafts accepted.",
    "baton_guard_syncs_total": "Steps that waited for the previous one to be committed, for a grammar on any rank.",
    "baton_war_barrier_total": "Waits of the schedule stream for a step in flight: on its event, or on a fence.",
    "baton_device_idle_seconds_total": "Time that devices spent between steps while there was work.",
    "baton_dropped_messages_total": "Messages between processes that could not be read.",
}


class Stream:
    """One request's record, as it grows. Each reader keeps its own cursor, so a slow one delays nobody."""

    def __init__(self, fleet: Fleet, record: Record) -> None:
        self._fleet, self._record = fleet, record
        self._changed = asyncio.Event()
        record.on_change = self._changed.set
        self.id = record.id
        self.tokens: list[Token] = record.tokens
        self.scores: list[Token] = record.scores
        self.stats: RequestStats = record.stats
        self.versions: list[tuple[str, int]] = record.versions

    @property
    def finish(self) -> Finish | None:
        return self._record.finish

    @property
    def scored_by(self) -> str | None:
        return self._record.scored_by

    @property
    def failovers(self) -> int:
        return self._record.failovers

    @property
    def weight_version(self) -> str:
        """The fleet's, now."""
        return self._fleet.control.state.weights.version

    async def accepted(self) -> None:
        """Wait until a worker has taken the request, or it has finished."""
        while not (self._record.is_accepted or self.finish):
            await self._change()

    async def wait(self, seen: int) -> None:
        """Wait until there are more than `seen` tokens, or it has finished."""
        while len(self.tokens) <= seen and not self.finish:
            await self._change()

    def close(self) -> None:
        self._fleet.close(self._record)

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Router:
    def __init__(
        self,
        settings: FleetSettings,
        admission: AdmissionSettings,
        context_length: int | None,
        endpoint: str,
        tokenizer: str,
        state: FileStore,
    ) -> None:
        """`tokenizer` is the digest that workers must have."""
        self._context = open_context(settings)
        self._listener = Listener(self._context, endpoint)
        self.endpoint = self._listener.endpoint
        self._clock = WatchClock()
        state.begin()
        membership = Membership(tokenizer, context_length, settings.worker_timeout)
        self._fleet = Fleet(admission, membership, self._send, state, time.time_ns)
        self._state, self.store = state, state.weights
        self._copy = ServedCopy(self.store, self._fleet.relay.ask, settings.worker_timeout)
        self._fleet.relay.take_own = lambda chunk: self._copy.receive(chunk, self._clock())
        self.on_observation: Callable[[str, float], object] = lambda name, value: None
        self._fleet.observe = lambda name, value: self.on_observation(name, value)
        self._fleet.relay.read_own = lambda request: read_chunk(self.store, request)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._read_is_due = False

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._listener.socket.fileno(), self._read)
        self._tick()

    async def close(self) -> None:
        self._fleet.end_all(Finish("abort", "the server is shutting down"))
        if self._loop and self._timer:
            self._loop.remove_reader(self._listener.socket.fileno())
            self._timer.cancel()
        self._loop = None
        while self._fleet.control.calls:
            self._fleet.control.calls.popleft().on_done(UpdateFailed("the server is shutting down"))
        if staged := self.staged:
            self._state.renew_mark()
            log.info("%s stays for the next launch (%d MB); --fresh deletes it", staged.path, staged.size // 10**6)
        self._keep_served_file()
        self._context.destroy()

    @property
    def ready(self) -> bool:
        """A new request would be served."""
        return self._fleet.is_admitting and self._fleet.has_workers and not self.paused

    @property
    def paused(self) -> bool:
        return self._fleet.control.state.paused

    @property
    def weight_version(self) -> str:
        return self._fleet.control.state.weights.version

    @property
    def staged(self) -> Staged | None:
        """This host's copy of the weights being served, if they are an update."""
        return self._copy.staged

    @property
    def launch_checkpoint(self) -> str | None:
        """The digest of the weights that the workers were launched with, while they serve those."""
        identity = self._fleet.membership.identity
        return identity.checkpoint if identity and not self._fleet.control.state.weights.file else None

    @property
    def has_buckets(self) -> bool:
        """As last noted, by this router or by the one before it."""
        return self._fleet.control.has_buckets

    def note_buckets(self, has_buckets: bool) -> None:
        self._fleet.control.note_buckets(has_buckets)

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return self._fleet.membership.tensor_shapes

    @property
    def open_requests(self) -> int:
        return len(self._fleet.records)

    @property
    def context_length(self) -> int | None:
        return self._fleet.membership.context_length if self._fleet.membership.identity else None

    def workers(self) -> list[WorkerStatus]:
        return self._fleet.membership.statuses()

    def counters(self) -> list[tuple[str, dict[str, str], float]]:
        totals, samples = self._fleet.counters, []
        for name in COUNTER_HELP:
            key = name.removeprefix("baton_").removesuffix("_total")
            if key == "war_barrier":
                samples += [(name, {"kind": kind}, totals[f"{key}_{kind}"]) for kind in ("event", "fence")]
            elif key == "guard_syncs":
                for member in self._fleet.membership.ready("decode", "null"):
                    labels = {"worker": member.info.worker, "rank": str(member.info.rank)}
                    samples.append((name, labels, member.stats.counters.get(key, 0)))
            else:
                samples.append((name, {}, totals[key]))
        return samples

    def check(self, prompt: list[int], params: SamplingParams, resumed: Sequence[int] = ()) -> None:
        """Raises RequestError or Unavailable."""
        self._fleet.check(prompt, params, resumed)

    def submit(self, submission: Submission) -> Stream:
        """Raises what `check` does, or Overloaded."""
        return Stream(self._fleet, self._fleet.submit(submission))

    def abort(self, id: str) -> None:
        self._fleet.abort(id)

    def abort_all(self) -> None:
        self._fleet.end_all(ABORTED)

    def abort_running(self) -> None:
        self._fleet.abort_running()

    def stop_admitting(self) -> None:
        self._fleet.is_admitting = False

    def drain(self, worker: str) -> bool:
        """Raises UpdateFailed."""
        return self._fleet.drain(worker)

    # Control calls take turns, go on if their caller is cancelled, and return once every rank in service has followed.
    # One that raises UpdateFailed has changed nothing.

    async def pause(self, mode: PauseMode) -> None:
        await self._call(self._fleet.control.pause(mode))

    async def resume(self) -> None:
        await self._call(self._fleet.control.resume())

    async def flush(self) -> None:
        await self._call(self._fleet.control.flush())

    async def relabel(self, version: str) -> None:
        await self._call(self._fleet.control.relabel(version))

    async def commit(self, staged: Staged, version: str | None, abort_running: bool = False) -> None:
        """Serve a complete checkpoint. It releases `staged`, even if it fails."""
        await self._call(self._fleet.control.update(staged.id, version, abort_running), staged)

    async def _call(self, steps: Iterator[Callable[[], bool]], staged: Staged | None = None) -> None:
        done: asyncio.Future[UpdateFailed | None] = asyncio.get_running_loop().create_future()

        def on_done(error: UpdateFailed | None) -> None:
            self._keep_served_file()
            if staged:
                staged.release()
            if not done.cancelled():
                done.set_result(error)

        if self._loop:
            self._fleet.call(Call(steps, on_done))
        else:
            on_done(UpdateFailed("the server is shutting down"))
        if error := await done:
            raise error

    def _keep_served_file(self) -> None:
        self._copy.keep(self._fleet.control.state.weights.file if self._loop else None, self._clock())

    def _send(self, worker: str, message: wire.Message | wire.Refused) -> bool:
        # ZMQ's descriptor signals edges, and a send can swallow the edge of a message that has come in.
        if self._loop and not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)
        return self._listener.send(worker, message)

    def _read(self) -> None:
        self._read_is_due = False
        if self._loop:
            for sender, frame in self._listener.receive():
                self._fleet.receive(sender, frame, self._clock())

    def _tick(self) -> None:
        if self._loop:
            self._timer = self._loop.call_later(wire.HEARTBEAT_SECONDS, self._tick)
            self._read()
            self._fleet.tick(self._clock())
            self._keep_served_file()
