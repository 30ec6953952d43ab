"""The one loop. Every worker runs it, whatever its role, with or without overlap or a drafter."""

from collections.abc import Callable
from typing import Protocol

from engine.schedule.plan import Plan, Result
from engine.schedule.scheduler import Scheduler


class Step(Protocol):
    def result(self, meanwhile: Callable[[], object]) -> Result:
        """Wait for the step's tokens, not for its drafts. Calls `meanwhile` every few milliseconds."""


class Executor(Protocol):
    def launch(self, plan: Plan, after_pause: bool) -> Step:
        """Queue a step without waiting for the device. At most one earlier step is still uncommitted."""


class Loop:
    def __init__(self, scheduler: Scheduler, executor: Executor, overlap: bool) -> None:
        self.scheduler, self.executor, self.overlap = scheduler, executor, overlap
        self._in_flight: Step | None = None
        self._paused = True

    def step(self, meanwhile: Callable[[], object] = lambda: None) -> bool:
        """Launch step N, then commit step N-1. False if there was nothing to do, nor will be until input comes."""
        plan = self.scheduler.plan()
        launched = self.executor.launch(plan, self._paused) if plan else None
        self._paused = plan is None
        due, self._in_flight = (self._in_flight, launched) if self.overlap else (launched, None)
        if due:
            self.scheduler.commit(due.result(meanwhile))
        return bool(due or launched or self.scheduler.has_bursts)
