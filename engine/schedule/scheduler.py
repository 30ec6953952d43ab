"""Spends one token budget on the rows that lack KV, and commits what comes back. No torch, clock or socket."""

import logging
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from engine.cache.pages import chain_start
from engine.limits import Limits
from engine.request import Burst, Finish, Request
from engine.schedule.constraint import Constraint
from engine.schedule.draft_length import DraftLength
from engine.schedule.gathering import is_worth_waiting
from engine.schedule.plan import Binding, Mapping, Masks, Outcome, Plan, Result, Work
from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.sequence import Job, Lease

log = logging.getLogger(__name__)

_JOB_PRIORITY, _LEASE_PRIORITY = attrgetter("priority"), attrgetter("job.priority")


class Planned(NamedTuple):
    plan: Plan
    leases: list[Lease]  # one for each of its `work`


class Scheduler:
    def __init__(self, limits: Limits, identity: str, draft_length: DraftLength, reuse_pages: bool = True) -> None:
        assert limits.pages_for(limits.row_length) <= limits.pages, "the oldest request must fit alone"
        self.limits = limits
        self.cache = PrefixCache(limits)
        self.jobs: dict[str, Job] = {}
        self.waiting: list[Job] = []  # oldest first
        self.running: list[Lease] = []  # oldest first
        self.counters: Counter[str] = Counter()
        self.masks_built = 0
        self.identity = identity
        self.paused = False
        self.on_admit: Callable[[Job], object] = lambda job: None
        self.shares_cores: Callable[[], bool] = lambda: False
        self._draft_length = draft_length
        self._private_salts = None if reuse_pages else count()
        self.free_rows = list(reversed(range(limits.rows)))
        self._bursts: list[Burst] = []

    def add(self, request: Request, keep_pages: bool = False, constraint: Constraint | None = None) -> Job:
        """Queue a request, in place of any earlier attempt. With `keep_pages` it stays until it is aborted."""
        self.abort(request.id)
        job = Job(request, self.limits.context_length, self._chain_start(request), keep_pages, constraint)
        self.jobs[request.id] = job
        insort(self.waiting, job, key=_JOB_PRIORITY)
        return job

    def abort(self, id: str) -> None:
        job = self.jobs.pop(id, None)
        if job and job.lease:
            self._end(job.lease)
        elif job:
            self.waiting.remove(job)

    def change_weights(self, identity: str) -> None:
        """Needs no step in flight. Rows that decode keep their KV; the rest start again, which ends all fills."""
        self.identity = identity
        for lease in self.running[::-1]:
            if lease.decoding:
                lease.mixed = True
            else:
                self._retract(lease)
        for job in self.jobs.values():
            job.rename_pages(self._chain_start(job.request))
        self.cache.pool.forget()

    @property
    def has_bursts(self) -> bool:
        return bool(self._bursts)

    def take_bursts(self) -> list[Burst]:
        bursts, self._bursts = self._bursts, []
        return bursts

    def plan(self) -> Planned:
        """The next step, planned without the results of the one in flight. Empty if no row can advance."""
        if self.paused:
            return Planned(Plan(), [])
        self._admit()
        if is_worth_waiting(self.running, self.cache) and self.shares_cores():
            return Planned(Plan(), [])
        plan, leases = Plan(), []
        plan.draft_steps = self._draft_length.choose(len(self.running))
        tokens, outputs = self.limits.step_tokens, self.limits.outputs
        for lease in sorted(self.running, key=attrgetter("decoding"), reverse=True):
            if not lease.live:
                continue
            if lease.decoding:
                work = self._decode(lease, tokens, outputs, plan.draft_steps)
            else:
                work = self._bootstrap(lease, tokens, outputs, plan.draft_steps)
            if work:
                if lease.mapped < len(lease.pages):
                    self._map(plan, lease)
                plan.work.append(work)
                leases.append(lease)
                tokens, outputs = tokens - work.length, outputs - work.outputs
        return Planned(plan, leases)

    def masks(self, planned: Planned, drafts: list[list[int]], meanwhile: Callable[[], object]) -> Masks:
        """Every earlier step must be committed. A matcher that fails ends its own request and no other."""
        masks = {}
        for index, (lease, work) in enumerate(zip(planned.leases, planned.plan.work, strict=True)):
            job, request = lease.job, lease.job.request
            if lease.live and work.masked and job.constraint:
                try:
                    masks[index] = job.constraint.masks(job.tokens, request.prompt_length, drafts[index])
                except Exception as error:
                    log.warning("the grammar of request %r failed: %s", request.id, error)
                    finish = Finish("error", f"the grammar failed: {error}")
                    self._bursts.append(Burst(request.id, request.attempt, len(job.tokens), finish=finish))
                    self.abort(request.id)
                self.masks_built += 1
                meanwhile()  # a batch of slow grammars must not look like a dead worker
        return masks

    def commit(self, planned: Planned, result: Result) -> None:
        plan, leases = planned
        self._draft_length.observe(plan, result)
        self.counters["steps"] += 1
        speculates, earlier = self.limits.drafts > 0, len(self._bursts)
        for lease, work, outcome in zip(leases, plan.work, result.outcomes, strict=True):
            if not lease.live:
                continue
            job = lease.job
            if work.start is not None:
                job.scores += outcome.scores
                job.tokens_computed += work.length
                self.counters["prefill_tokens"] += work.length
                self.cache.seal(lease, work.start + work.length)
            if work.samples:
                del lease.in_flight[0]
                self._emit(lease, outcome, speculates and work.start is None)
            elif work.start is not None and work.start + work.length == job.bootstrap_end and not job.keeps_pages:
                self._emit(lease, outcome, verified=False)
        if speculates:
            tallies = [burst.tally for burst in self._bursts[earlier:] if burst.tally]
            self.counters["spec_draft_tokens"] += sum([tally.drafted_tokens for tally in tallies])
            self.counters["spec_accepted_tokens"] += sum([tally.accepted_tokens for tally in tallies])

    def _chain_start(self, request: Request) -> bytes:
        salt = request.cache_salt if self._private_salts is None else str(next(self._private_salts))
        return chain_start(self.identity, salt)

    def _admit(self) -> None:
        while self.waiting and self.free_rows:
            job = self.waiting[0]
            older = bisect_left(self.running, job.priority, key=_LEASE_PRIORITY)
            # A spare page for each older row, or the newcomer would be retracted at once.
            job.lease = self.cache.reserve(job, self.free_rows[-1], spare=older)
            if job.lease:
                del self.waiting[0], self.free_rows[-1]
                insort(self.running, job.lease, key=_LEASE_PRIORITY)
                self.counters["prompt_tokens"] += len(job.tokens)
                self.counters["cached_tokens"] += job.lease.found * self.limits.page_size
                self.on_admit(job)
            elif older < len(self.running):
                self._retract(self.running[-1])
            else:
                return

    def _decode(self, lease: Lease, tokens: int, outputs: int, draft_steps: int) -> Work | None:
        job, in_flight = lease.job, lease.in_flight
        wanted = job.limit - len(job.tokens) - len(in_flight)  # each step in flight adds at least one
        if wanted <= 0 or not tokens or not outputs:
            return None
        length = min(1 + lease.drafts, wanted, tokens, outputs) if lease.drafts else 1
        latest_start = len(job.tokens) - 1 + sum(in_flight)
        reach = latest_start + length + (1 + draft_steps if self.limits.drafts else 0)
        if reach > len(lease.pages) * self.limits.page_size and not self._grow(lease, reach):
            return None
        lease.drafts = draft_steps
        in_flight.append(length)
        return Work(lease.row, None, length, length, True, job.params.top_logprobs, job.constraint is not None)

    def _bootstrap(self, lease: Lease, tokens: int, outputs: int, draft_steps: int) -> Work | None:
        job = lease.job
        if not self.cache.catch_up(lease):
            return None
        start = lease.planned
        if start == job.bootstrap_end and not lease.mapped and not job.keeps_pages:  # the cache had all of it
            self._emit(lease, Outcome([], [], 0), verified=False)
            return None
        scored_from = max(start, job.first_output)
        end = min(job.bootstrap_end, start + tokens, scored_from + outputs)
        if end <= start:
            return None
        lease.planned, samples = end, job.samples and end == job.bootstrap_end
        if samples:
            lease.decoding, lease.drafts = True, draft_steps
            lease.in_flight.append(1)
        masked = samples and job.constraint is not None
        return Work(lease.row, start, end - start, max(0, end - scored_from), samples, job.params.top_logprobs, masked)

    def _grow(self, lease: Lease, reach: int) -> bool:
        """Find pages for all that a decode may write, if need be from younger requests, none of them planned yet."""
        missing = self.limits.pages_for(reach) - len(lease.pages)
        while missing > self.cache.pool.available:
            if self.running[-1] is lease:
                return False
            self._retract(self.running[-1])
        lease.pages += self.cache.pool.allocate(missing)
        return True

    def _map(self, plan: Plan, lease: Lease) -> None:
        job = lease.job
        if not lease.mapped:
            plan.bindings.append(Binding(lease.row, job.tokens[:], job.request.prompt_length, job.params))
        plan.mappings.append(Mapping(lease.row, lease.mapped, lease.pages[lease.mapped :]))
        lease.mapped = len(lease.pages)

    def _emit(self, lease: Lease, outcome: Outcome, verified: bool) -> None:
        job = lease.job
        burst = job.take(outcome, verified)
        self._bursts.append(burst)
        if len(job.tokens) > (lease.sealed + 1) * self.limits.page_size:
            self.cache.seal(lease, len(job.tokens) - 1)
        if burst.finish:
            self.abort(job.request.id)

    def _retract(self, lease: Lease) -> None:
        job = lease.job
        self._end(lease)
        job.scores = []
        job.tally.retractions += 1
        self.counters["rebootstraps"] += 1
        insort(self.waiting, job, key=_JOB_PRIORITY)

    def _end(self, lease: Lease) -> None:
        lease.job.lease, lease.live = None, False
        self.running.remove(lease)
        self.free_rows.append(lease.row)
        self.cache.release(lease)
