"""The one loop. Every rank runs it, whatever its role, with or without overlap, a drafter or a grammar."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from engine.schedule.plan import Masks, Plan, Result
from engine.schedule.scheduler import Planned, Scheduler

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


class Loop:
    """Ranks that share collectives act on all their votes together, and never on what only one of them knows."""

    def __init__(self, scheduler: Scheduler, executor: Executor, overlap: bool) -> None:
        self.scheduler, self.executor, self.overlap = scheduler, executor, overlap
        self.vote: Callable[[Vote], list[Vote]] = lambda mine: [mine]  # a group replaces it with its all-gather
        self.counters: Counter[str] = Counter()
        self.agreed = False  # at the last step, every rank made the same offer
        self._in_flight: tuple[Planned, Step] | None = None
        self._paused = True

    def step(self, on_wait: OnWait = lambda: None, offer: int = 0) -> bool:
        """Launch step N, then commit step N-1. False if no rank has anything to do until input comes."""
        planned = self.scheduler.plan()
        plan, busy = planned.plan, bool(self._in_flight or self.scheduler.has_outputs)
        votes = self.vote(Vote(plan.tokens, guard=plan.masked and bool(self._in_flight), busy=busy, offer=offer))
        self.agreed = all(vote.offer == offer for vote in votes)
        plan.rank_tokens = [vote.tokens for vote in votes]
        launched = None
        if any(plan.rank_tokens):  # from here the plan is frozen: a row that ends still runs, and is dropped
            step = self.executor.launch(plan, self._paused)
            if any(vote.guard for vote in votes):
                self._guard(on_wait)
            step.sample(self.scheduler.masks(planned, step.drafts(on_wait), on_wait) if plan.masked else {})
            launched = planned, step
        self._commit(on_wait)
        self._in_flight, self._paused = launched, not launched
        if not self.overlap:
            self._commit(on_wait)
        return bool(launched) or any(vote.busy for vote in votes)

    def settle(self, on_wait: OnWait = lambda: None) -> None:
        """Leave no step in flight."""
        self._commit(on_wait)
        self._paused = True

    def _guard(self, on_wait: OnWait) -> None:
        self.counters["guard_syncs"] += 1
        self._commit(on_wait)

    def _commit(self, on_wait: OnWait) -> None:
        if self._in_flight:
            (planned, step), self._in_flight = self._in_flight, None
            self.scheduler.commit(planned, step.result(on_wait))
