"""Which workers belong to the fleet, and what they last said. No I/O and no clock."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import asdict, replace

from disagg import wire
from engine.identity import Identity
from engine.settings import Role
from engine.weights.drafter_tensors import DrafterTensors

log = logging.getLogger(__name__)

MOST_WORKERS = 4096  #: Ranks on one router
_MOST_COUNTERS = 1024
_LOADING_SILENCE = 600.0  # a worker says nothing while it imports torch or reads one huge tensor


class WorkerStatus(Struct):
    id: str
    role: Role
    rank: int
    leads: bool  # a tensor-parallel follower repeats its leader's figures
    pid: int
    worker_pid: int
    state: str
    running: int
    queued: int
    pages_in_use: int
    pages_cached: int
    pages_total: int
    rolling_pages_in_use: int
    rolling_pages_cached: int
    rolling_pages_total: int
    backlog: int
    weight_version: str
    device: str
    progress: float
    counters: dict[str, float]
    host: str = ""
    release: str = ""


@dataclass(eq=False)
class Member:
    id: str  # the name of its socket
    info: wire.RankInfo
    last_advance: float
    loaded: float = 0.0
    registration: wire.Register | None = None
    stats: wire.Stats = field(default_factory=wire.Stats)
    applied: wire.AppliedState = field(default_factory=wire.AppliedState)
    others: wire.Others | None = None  # if it has other routers
    has_caught_up: bool = False  # it has been in the fleet's state, and each change since has waited for it
    kernels_finished: int | None = None
    commands: int = 0  # sent to it
    reports: int = 0

    def status(self, follower: int, draining: bool) -> WorkerStatus:
        return WorkerStatus(
            id=self.info.worker,
            role=self.info.role,
            rank=self.info.rank + follower,
            leads=not follower,
            pid=self.info.pids[follower],
            worker_pid=self.info.worker_pid,
            state="draining" if draining else "ready" if self.has_caught_up else "starting",
            weight_version=self.applied.weights.version,
            device=self.registration.identity.device if self.registration else "",
            progress=1.0 if self.registration else self.loaded,
            host=self.info.host,
            release=self.info.release,
            **asdict(self.stats),
        )


class Membership:
    def __init__(self, tokenizer: str, context_length: int | None, timeout: float) -> None:
        self.members: dict[str, Member] = {}
        self.identity: Identity | None = None  # the first worker's
        self.vocab_size = 0
        self.tensor_shapes: dict[str, tuple[int, ...]] = {}
        self.drafter_tensors: DrafterTensors | None = None
        self.draining: set[str] = set()  # workers, with all their ranks
        self.context_length = context_length
        self.context_is_fixed = context_length is not None  # once a request has been admitted under it
        self.counters: dict[str, float] = defaultdict(float)  # summed over all workers, the dead too
        self._tokenizer, self._timeout = tokenizer, timeout
        self._ready: dict[tuple[Role, ...], list[Member]] = {}  # asked for at every message
        self._kv_endpoints: list[str] | None = None  # so is this

    def ready(self, *roles: Role) -> list[Member]:
        """The ranks in service: of these roles, or of all."""
        if roles not in self._ready:
            self._ready[roles] = [
                member
                for member in self.members.values()
                if member.has_caught_up and member.info.worker not in self.draining
                if not roles or member.info.role in roles
            ]
        return self._ready[roles]

    def kv_endpoints(self) -> list[str]:
        """Of the prefill ranks in service."""
        if self._kv_endpoints is None:
            registrations = [member.registration for member in self.ready("prefill")]
            self._kv_endpoints = sorted(each.kv_endpoint for each in registrations if each and each.kv_endpoint)
        return self._kv_endpoints

    def kv_backlogs(self) -> list[int]:
        """For each of the `kv_endpoints`."""
        ranks = {each.registration.kv_endpoint: each for each in self.ready("prefill") if each.registration}
        return [ranks[endpoint].stats.backlog for endpoint in self.kv_endpoints()]

    def put_in_service(self, member: Member) -> None:
        member.has_caught_up = True
        self._forget_lists()

    def drain(self, worker: str) -> None:
        self.draining.add(worker)
        self._forget_lists()

    def undrain(self, worker: str, has_caught_up: bool) -> None:
        self.draining.discard(worker)
        for member in self.ranks_of(worker):
            member.has_caught_up &= has_caught_up
        self._forget_lists()

    def set_role(self, member: Member, role: Role) -> None:
        member.info = replace(member.info, role=role)
        self._forget_lists()

    def ranks_of(self, worker: str) -> list[Member]:
        return [member for member in self.members.values() if member.info.worker == worker]

    def statuses(self) -> list[WorkerStatus]:
        """One for each rank."""
        return [
            member.status(index, member.info.worker in self.draining)
            for member in self.members.values()
            for index in range(len(member.info.pids))
        ]

    def loading(self, id: str, message: wire.Loading, now: float) -> None:
        if id not in self.members and len(self.members) < MOST_WORKERS:
            self.members[id] = Member(id, message.info, now)
        if (member := self.members.get(id)) and not member.registration:
            member.loaded, member.last_advance = message.progress, now

    def register(self, id: str, message: wire.Register, weights: wire.Weights, now: float) -> Member:
        """Raises Refused. The caller has removed any earlier member of this id."""
        if message.tokenizer != self._tokenizer:
            raise wire.Refused(f"tokenizer.json is {message.tokenizer}, but the router's is {self._tokenizer}")
        if message.identity.page_size < 1:
            raise wire.Refused(f"page size is {message.identity.page_size}")
        theirs, fleet = message.identity, self.identity or message.identity
        expected, update = fleet, weights if weights.file else message.applied.weights
        if update.file:  # it will serve that, whatever it was launched with
            theirs, expected = theirs.updated(update.digest), fleet.updated(update.digest)
        refusal = wire.Mismatch if any(each.registration for each in self.members.values()) else wire.Refused
        if difference := theirs.difference(expected):
            if refusal is wire.Mismatch or not (message.others and message.others.routers):
                raise refusal("{} is {}, but the fleet's is {}".format(*difference))
            fleet = message.identity  # the other routers have taken it in, and the one that we took first is gone
        if self.context_is_fixed and message.context_length < (self.context_length or 0):
            raise refusal(f"context length is {message.context_length}, but the fleet's is {self.context_length}")
        if len(self.members) >= MOST_WORKERS:
            raise wire.Refused(f"fleet already has {MOST_WORKERS} workers")
        if fleet is not self.identity:
            self.identity, self.vocab_size = fleet, message.vocab_size
        self.tensor_shapes, message.tensor_shapes = message.tensor_shapes, {}
        self.drafter_tensors, message.drafter_tensors = message.drafter_tensors, None
        # Its counters start from here: what it did in an earlier session was counted then.
        self.members[id] = Member(
            id,
            message.info,
            now,
            registration=message,
            stats=message.stats,
            applied=message.applied,
            others=message.others,
        )
        log.debug("worker %s registered", id)
        self._settle_context()
        return self.members[id]

    def remove(self, member: Member) -> None:
        del self.members[member.id]
        self._forget_lists()
        self._settle_context()

    def report(self, id: str, message: wire.Report, now: float) -> Member | None:
        """None if the report is from a session that we don't know."""
        member = self.members.get(id)
        if not member or not member.registration or member.registration.session != message.session:
            return None
        if message.progress is None or message.progress != member.kernels_finished:
            member.last_advance = now
        for name, total in message.stats.counters.items():
            if name in self.counters or len(self.counters) < _MOST_COUNTERS:
                self.counters[name] += total - member.stats.counters.get(name, 0)
        member.stats, member.applied, member.kernels_finished = message.stats, message.applied, message.progress
        member.others = message.others
        return member

    def stalled(self, now: float) -> list[Member]:
        """Workers that are silent, or whose device has finished nothing, for too long."""
        return [
            member
            for member in self.members.values()
            if now - member.last_advance > (self._timeout if member.registration else _LOADING_SILENCE)
        ]

    def _forget_lists(self) -> None:
        self._ready.clear()
        self._kv_endpoints = None

    def _settle_context(self) -> None:
        lengths = {member.registration.context_length for member in self.members.values() if member.registration}
        if lengths and not self.context_is_fixed:
            if len(lengths) > 1:
                log.warning("context length is %d, what the smallest worker's KV pool holds", min(lengths))
            self.context_length = min(lengths)
