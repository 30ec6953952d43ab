"""The one loop. Every rank runs it, whatever its role, with or without overlap, a drafter or a grammar."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from engine.schedule.plan import Masks, Plan, Result
from engine.schedule.scheduler import Planned, Scheduler
from engine.trace.tracer import NO_TRACER, Tracer

OnWait = Callable[[], object]  # called as the host starts to wait for a step, and then at each poll
POLL_SECONDS = 0.05  # each takes a core from the kernels, and what it brings in cannot be planned before the step ends


class Step(Protocol):
    def drafts(self, on_wait: OnWait) -> list[list[int]]:
        """What each row of the plan is verifying. Waits for the previous step's drafter, not for this forward pass."""

    def sample(self, masks: Masks) -> None:
        """Queue the rest of the step: sample, publish, draft and stash."""

    def result(self, on_wait: OnWait) -> Result:
        """Wait for the step's tokens, not for its drafts."""


class Executor(Protocol):
    def launch(self, plan: Plan, after_pause: bool) -> Step:
        """Queue a forward pass without waiting for the device. At most one earlier step is still uncommitted."""


class Vote(NamedTuple):
    tokens: int
    guard: bool  # a grammar's masks need the previous step committed
    busy: bool
    offer: int = 0  # the number of a change that this rank is ready to make, such as a pause or new weights
    adapters: bool = False  # its plan has some, so the MLP of every rank needs them


def vote_alone(mine: Vote) -> list[Vote]:
    return [mine]


@dataclass
class Loop:
    """Ranks that share collectives act on all their votes together, and never on what only one of them knows."""

    scheduler: Scheduler
    executor: Executor
    overlap: bool
    vote: Callable[[Vote], list[Vote]] = vote_alone  # in a group, its all-gather
    tracer: Tracer = NO_TRACER

    def __post_init__(self) -> None:
        self.counters: Counter[str] = Counter()
        self.agreed = False  # at the last step, every rank made the same offer
        self._in_flight: tuple[Planned, Step] | None = None
        self._paused = True

    def step(self, on_wait: OnWait = lambda: None, offer: int = 0) -> bool:
        """Launch step N, then commit step N-1. False if no rank has anything to do until input comes."""
        with self.tracer.host("plan"):
            planned = self.scheduler.plan()
        plan, masked, overlaps = planned.plan, planned.plan.masked, bool(self._in_flight)
        with self.tracer.host("vote"):
            is_busy = overlaps or self.scheduler.has_outputs
            votes = self.vote(Vote(plan.tokens, masked and overlaps, is_busy, offer, bool(plan.adapters)))
        plan.rank_tokens, guards, busy, offers, adapters = map(list, zip(*votes, strict=True))
        plan.rank_adapters = any(adapters)
        self.agreed, launched = set(offers) == {offer}, None
        if any(plan.rank_tokens):  # from here the plan is frozen: a row that ends still runs, and is dropped
            step = self.executor.launch(plan, self._paused)
            if any(guards):
                self._guard(on_wait)
            step.sample(self._masks(planned, step.drafts(on_wait), on_wait) if masked else {})
            launched = planned, step
        self._commit(on_wait)
        self._in_flight, self._paused = launched, not launched
        if not self.overlap:
            self._commit(on_wait)
        return bool(launched) or any(busy)

    def settle(self, on_wait: OnWait = lambda: None) -> None:
        """Leave no step in flight."""
        self._commit(on_wait)
        self._paused = True

    def _guard(self, on_wait: OnWait) -> None:
        self.counters["guard_syncs"] += 1
        with self.tracer.host("guard"):
            self._commit(on_wait)

    def _masks(self, planned: Planned, drafts: list[list[int]], on_wait: OnWait) -> Masks:
        with self.tracer.host("masks"):
            return self.scheduler.masks(planned, drafts, on_wait)

    def _commit(self, on_wait: OnWait) -> None:
        if self._in_flight:
            (planned, step), self._in_flight = self._in_flight, None
            result = step.result(on_wait)
            with self.tracer.host("commit"):
                self.scheduler.commit(planned, result)
