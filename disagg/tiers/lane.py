"""Jobs on their way through one thread of a tier, and whether that thread is to be given more. No I/O and no clock."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, TypeVar

from disagg.tiers.interface import Runner

log = logging.getLogger(__name__)

T = TypeVar("T")

SLOWEST_BYTES = 32 << 20  #: Bytes a second below which a tier of KV pages counts as failed
_LONGEST_REST = 16  # times the patience
_WARNING_SECONDS = 60.0


@dataclass(eq=False)
class Job(Generic[T]):
    """It changes only in `Lane.advance`, whatever its thread does meanwhile."""

    future: Future[T]
    size: int
    deadline: float
    is_over: bool = False
    result: T | None = None  # None if it failed


class Lane:
    """A job that fails or is late takes all with it. Then only probes go through, which no request waits for."""

    def __init__(
        self,
        runner: Runner,
        probe: Callable[[], object],
        patience: float,
        counters: Counter[str],
        tier: str,
        action: str,
    ) -> None:
        self.is_up = True
        self.queued_bytes = 0
        self._runner, self._probe, self._patience = runner, probe, patience
        self._counters, self._tier, self._action = counters, tier, action
        self._jobs: deque[Job[Any]] = deque()
        self._probing: Job[object] | None = None
        self._rest, self._probe_at = 0.0, 0.0
        self._up_since = self._warned_at = -inf
        self._has_begun = self._has_warned = False

    def submit(self, work: Callable[[], T], size: int, now: float) -> Job[T]:
        self.queued_bytes += size
        self._jobs.append(job := self._start(work, size, now))
        return job

    def advance(self, now: float) -> None:
        if not self._has_begun:  # so a wrong address shows in the log of the launch
            self._has_begun = True
            self.submit(self._probe, 0, now)
        while self._jobs:
            job = self._jobs[0]
            if not job.future.done():
                if now > job.deadline:
                    self._fail("it is too slow, or frozen", now)
                break
            if error := job.future.exception():
                self._fail(str(error) or type(error).__name__, now)
                break
            job.is_over, job.result = True, job.future.result()
            self.queued_bytes -= self._jobs.popleft().size
        if not self.is_up:
            self._recover(now)

    def _start(self, work: Callable[[], T], size: int, now: float) -> Job[T]:
        return Job(self._runner.submit(work), size, now + self._patience + self.queued_bytes / SLOWEST_BYTES)

    def _fail(self, why: str, now: float) -> None:
        self._counters[f"kv_{self._tier}_failures"] += 1
        if now - self._warned_at > _WARNING_SECONDS:
            self._warned_at, self._has_warned = now, True
            log.warning("cannot %s the KV %s tier; serving without it: %s", self._action, self._tier, why)
        for job in self._jobs:
            job.future.cancel()
            job.is_over = True
        self._jobs.clear()
        # One that answers probes and fails real jobs is left alone for ever longer.
        longest = _LONGEST_REST * self._patience
        self._rest = min(2 * self._rest, longest) if now - self._up_since < longest else self._patience / 4
        self.is_up, self.queued_bytes, self._probe_at = False, 0, now + self._rest

    def _recover(self, now: float) -> None:
        if not (probe := self._probing):
            self._probing = self._start(self._probe, 0, now) if now >= self._probe_at else None
        elif not probe.future.done():  # its thread may be stuck, and a second would only queue
            probe.is_over = now > probe.deadline
        else:
            self.is_up = not (probe.is_over or probe.future.exception())
            self._probing, self._up_since, self._probe_at = None, now, now + self._patience / 4
            if not self.is_up:
                self._counters[f"kv_{self._tier}_failures"] += 1
            elif self._has_warned:
                self._has_warned = False
                log.info("trying again to %s the KV %s tier, which answers", self._action, self._tier)
