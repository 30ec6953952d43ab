"""Spends one token budget on the rows that lack KV, and commits what comes back. No torch, clock or socket."""

import logging
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Container
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from engine.cache.pages import chain_start
from engine.identity import adapted
from engine.limits import Limits
from engine.request import Request, RequestOutput
from engine.schedule.adapter_slots import MOST_PASSED, AdapterSlots
from engine.schedule.constraint import Constraint, finish_for
from engine.schedule.draft_lag import DraftLag
from engine.schedule.draft_length import DraftLength
from engine.schedule.gathering import is_worth_waiting
from engine.schedule.plan import Binding, Mapping, Masks, Outcome, Plan, Result, Work
from engine.schedule.prefix_cache import PrefixCache
from engine.schedule.rolling_pages import RollingPages
from engine.schedule.rolling_prefix_cache import RollingPrefixCache
from engine.schedule.sequence import BlockTable, OnStart, Sequence

log = logging.getLogger(__name__)

_SEQ_PRIORITY, _TABLE_PRIORITY = attrgetter("priority"), attrgetter("seq.priority")


class Planned(NamedTuple):
    plan: Plan
    tables: list[BlockTable]  # one for each of its `work`


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        identity: str,
        draft_length: DraftLength,
        reuse_pages: bool = True,
        shares_cores: Callable[[], bool] = lambda: False,
        open_adapters: Container[str] | None = None,
    ) -> None:
        assert limits.pages_for(limits.row_length) <= limits.pages, "the oldest request must fit alone"
        assert not 0 < limits.rolling_pages < limits.rolling_per_row, "the oldest request must fit alone"
        self.limits = limits
        self.cache = RollingPrefixCache(limits) if limits.rolling_pages else PrefixCache(limits)
        self._rolling = self.cache.rolling
        self.seqs: dict[str, Sequence] = {}
        self.waiting: list[Sequence] = []  # oldest first
        self.running: list[BlockTable] = []  # oldest first
        self.counters: Counter[str] = Counter()
        self.masks_built = 0
        self.identity = identity
        self.paused = False
        self._draft_length, self._shares_cores = draft_length, shares_cores
        self.reuses_pages, self._private_salts = reuse_pages, count()
        self._draft_lag = DraftLag(limits.page_size) if limits.drafts else None
        self.adapters = AdapterSlots(limits.adapters, open_adapters)
        self.free_rows = list(reversed(range(limits.rows)))
        self._outputs: list[RequestOutput] = []

    def add(
        self, request: Request, keep_pages: bool = False, constraint: Constraint | None = None, on_start: OnStart = None
    ) -> Sequence:
        """Queue a request, in place of any earlier attempt. With `keep_pages` it stays until it is aborted."""
        self.abort(request.id)
        seq = Sequence(
            request, self.limits.context_length, self._chain_start(request), keep_pages, constraint, on_start
        )
        self.seqs[request.id] = seq
        self.adapters.add(seq)
        insort(self.waiting, seq, key=_SEQ_PRIORITY)
        return seq

    def abort(self, id: str) -> None:
        if not (seq := self.seqs.pop(id, None)):
            return
        self.adapters.remove(seq)
        if seq.table:
            self._end(seq.table)
        else:
            self.waiting.remove(seq)

    def change_weights(self, identity: str) -> None:
        """Needs no step in flight. Rows that decode keep their KV; the rest start again, which ends all transfers."""
        self.identity = identity
        for table in self.running[::-1]:
            if table.decoding:
                table.mixed = True
            else:
                self._retract(table)
        for seq in self.seqs.values():
            seq.rename_pages(self._chain_start(seq.request))
        self.cache.forget()

    def vacate(self) -> None:
        """The pools' contents are about to be lost. Needs no step in flight. What the tiers have stays good."""
        for table in self.running[::-1]:
            self._retract(table)
        for pool in self.cache.pools:
            pool.forget()

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def take_outputs(self) -> list[RequestOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def plan(self) -> Planned:
        """The next step, planned without the results of the one in flight. Empty if no row can advance."""
        if self.paused:
            return Planned(Plan(), [])
        self._admit()
        if self._rolling:
            self._unblock(self._rolling)
        if is_worth_waiting(self.running, self.cache) and self._shares_cores():
            return Planned(Plan(), [])
        plan, tables = Plan(), []
        plan.draft_steps = self._draft_length.choose(len(self.running))
        plan.draft_floor = self._draft_length.floor
        tokens, outputs = self.limits.step_tokens, self.limits.outputs
        for table in sorted(self.running, key=attrgetter("decoding"), reverse=True):
            if not table.live:
                continue
            if table.decoding:
                work = self._decode(table, tokens, outputs, plan.draft_steps)
            else:
                work = self._bootstrap(table, tokens, outputs, plan.draft_steps)
            if work:
                if table.mapped < len(table.pages):
                    self._map(plan, table, work)
                if self._rolling and table.rolling_mapped < table.rolling_end:
                    plan.rolling_mappings.append(self._rolling.mapping(table))
                plan.work.append(work)
                tables.append(table)
                tokens, outputs = tokens - work.length, outputs - work.outputs
        if self.adapters.running and any(adapters := [table.seq.params.adapter for table in tables]):
            plan.adapters = adapters
        if self._draft_lag:
            self._draft_lag.add_to(plan, tables)
        return Planned(plan, tables)

    def masks(self, planned: Planned, drafts: list[list[int]], on_wait: Callable[[], object]) -> Masks:
        """Every earlier step must be committed. A matcher that fails ends its own request and no other."""
        masks = {}
        for index, (table, work) in enumerate(zip(planned.tables, planned.plan.work, strict=True)):
            seq, request = table.seq, table.seq.request
            if table.live and work.masked and seq.constraint:
                try:
                    masks[index] = seq.constraint.masks(seq.tokens, request.prompt_length, drafts[index])
                except Exception as error:
                    log.warning("the grammar of request %r failed: %s", request.id, error)
                    finish = finish_for(error, request, len(seq.tokens))
                    self._outputs.append(RequestOutput(request.id, request.attempt, len(seq.tokens), finish=finish))
                    self.abort(request.id)
                self.masks_built += 1
                on_wait()  # a batch of slow grammars must not look like a dead worker
        return masks

    def commit(self, planned: Planned, result: Result) -> None:
        plan, tables = planned
        self._draft_length.observe(plan, result)
        self.counters["steps"] += 1
        speculates, earlier = self.limits.drafts > 0, len(self._outputs)
        for table, work, outcome in zip(tables, plan.work, result.outcomes, strict=True):
            if not table.live:
                continue
            seq = table.seq
            if table.experts:
                table.experts.add_computed(len(seq.tokens) - 1 if work.start is None else work.start, outcome.experts)
            if work.start is not None:
                seq.scores += outcome.scores
                seq.tokens_computed += work.length
                self.counters["prefill_tokens"] += work.length
                self.cache.seal(table, work.start + work.length)
                if self._rolling:
                    self._rolling.trim(table, work.start + work.length)
            if work.samples:
                del table.in_flight[0]
                self._emit(table, outcome, speculates and work.start is None)
            elif work.start is not None and work.start + work.length == seq.bootstrap_end and not seq.keeps_pages:
                self._emit(table, outcome, verified=False)
        if speculates:
            stats = [output.stats for output in self._outputs[earlier:] if output.stats]
            self.counters["spec_draft_tokens"] += sum([each.drafted_tokens for each in stats])
            self.counters["spec_accepted_tokens"] += sum([each.accepted_tokens for each in stats])

    def _salt(self, request: Request) -> str:
        return request.cache_salt if self.reuses_pages else str(next(self._private_salts))

    def _chain_start(self, request: Request) -> bytes:
        return chain_start(adapted(self.identity, request.params.adapter), self._salt(request))

    def _admit(self) -> None:
        self.adapters.begin_round()
        passed = kept = 0  # a row is kept for each that only waits for an older one's routed experts
        while passed < len(self.waiting) and len(self.free_rows) > kept and passed <= MOST_PASSED:
            seq = self.waiting[passed]
            if seq.params.adapter and not self.adapters.admits(seq.params.adapter):
                passed += 1
                continue
            older = bisect_left(self.running, seq.priority, key=_TABLE_PRIORITY)
            if seq.first_routed is not None and self.cache.awaits_experts(seq, self.running[:older]):
                passed, kept = passed + 1, kept + 1
                continue
            # A spare page for each older row, or the newcomer would be retracted at once.
            seq.table = self.cache.reserve(seq, self.free_rows[-1], spare=older + kept)
            if seq.table:
                del self.waiting[passed], self.free_rows[-1]
                self._start(seq.table)
            elif older < len(self.running):
                self._retract(self.running[-1])
            else:
                return

    def _unblock(self, rolling: RollingPages) -> None:
        """Leave no row waiting for rolling pages that will not come."""
        while (stranded := self.cache.stranded()) or rolling.room < 0:
            for table in stranded:  # all at once, or each would wait for the others' promises
                table.seq.vain_waits += 1
                self._requeue(table)
            if not stranded:
                self._retract(self.running[-1])
            self._admit()

    def _start(self, table: BlockTable) -> None:
        seq = table.seq
        self.adapters.start(seq)
        insort(self.running, table, key=_TABLE_PRIORITY)
        self.counters["prompt_tokens"] += len(seq.tokens)
        self.counters["cached_tokens"] += table.found * self.limits.page_size
        if seq.on_start and not seq.has_started:
            seq.on_start()
        seq.has_started = True

    def _decode(self, table: BlockTable, tokens: int, outputs: int, draft_steps: int) -> Work | None:
        seq, in_flight = table.seq, table.in_flight
        wanted = seq.limit - len(seq.tokens) - len(in_flight)  # each step in flight adds at least one
        if wanted <= 0 or not tokens or not outputs:
            return None
        length = min(1 + table.drafts, wanted, tokens, outputs) if table.drafts else 1
        latest_start = len(seq.tokens) - 1 + sum(in_flight)
        reach = latest_start + length + (1 + draft_steps if self.limits.drafts else 0)
        if reach > len(table.pages) * self.limits.page_size and not self._grow(table, reach):
            return None
        if self._rolling and not self._roll(self._rolling, table, latest_start + length):
            return None
        table.drafts = draft_steps
        in_flight.append(length)
        return Work(table.row, None, length, length, True, seq.params.top_logprobs, seq.constraint is not None)

    def _bootstrap(self, table: BlockTable, tokens: int, outputs: int, draft_steps: int) -> Work | None:
        seq = table.seq
        if not self.cache.catch_up(table):
            return None
        start = table.planned
        if start == seq.bootstrap_end and not table.mapped and not seq.keeps_pages:  # the cache had all of it
            self._emit(table, Outcome([], [], 0), verified=False)
            return None
        scored_from = max(start, seq.first_output)
        end = min(seq.bootstrap_end, start + tokens, scored_from + outputs)
        if self._rolling and end > start:
            end = self._rolling.prefill(table, end)
        if end <= start:
            return None
        table.planned, samples = end, seq.samples and end == seq.bootstrap_end
        if samples:
            table.decoding, table.drafts = True, draft_steps
            table.in_flight.append(1)
            if self._rolling:
                del self._rolling.quotas[table]
        masked = samples and seq.constraint is not None
        return Work(table.row, start, end - start, max(0, end - scored_from), samples, seq.params.top_logprobs, masked)

    def _grow(self, table: BlockTable, reach: int) -> bool:
        """Find pages for all that a decode may write, if need be from younger requests, none of them planned yet."""
        missing = self.limits.pages_for(reach) - len(table.pages)
        while missing > self.cache.pool.available:
            if self.running[-1] is table:
                return False
            self._retract(self.running[-1])
        table.pages += self.cache.pool.allocate(missing)
        return True

    def _roll(self, rolling: RollingPages, table: BlockTable, reach: int) -> bool:
        """The same for rolling pages."""
        if missing := rolling.lacks(table, reach):
            while missing > rolling.room:
                if self.running[-1] is table:
                    return False
                self._retract(self.running[-1])
            rolling.decode(table, reach)
        return True

    def _map(self, plan: Plan, table: BlockTable, work: Work) -> None:
        seq = table.seq
        if not table.mapped:
            state = (table.slot, work.start or 0) if self.limits.recurrent else None
            request = seq.tokens[:], seq.request.prompt_length, seq.params
            plan.bindings.append(Binding(table.row, *request, state, salt=self._salt(seq.request)))
        plan.mappings.append(Mapping(table.row, table.mapped, table.pages[table.mapped :]))
        table.mapped = len(table.pages)

    def _emit(self, table: BlockTable, outcome: Outcome, verified: bool) -> None:
        seq = table.seq
        output = seq.take(outcome, verified)
        self._outputs.append(output)
        if len(seq.tokens) > (table.sealed + 1) * self.limits.page_size:
            self.cache.seal(table, len(seq.tokens) - 1)
        if self._rolling:
            self._rolling.trim(table, len(seq.tokens) - 1 - self.limits.margin)
        if output.finish:
            self.abort(seq.request.id)

    def _retract(self, table: BlockTable) -> None:
        table.seq.stats.retractions += 1
        self.counters["rebootstraps"] += 1
        self._requeue(table)

    def _requeue(self, table: BlockTable) -> None:
        self._end(table)
        table.seq.scores = []
        insort(self.waiting, table.seq, key=_SEQ_PRIORITY)

    def _end(self, table: BlockTable) -> None:
        table.seq.table, table.live = None, False
        self.running.remove(table)
        self.adapters.stop(table.seq)
        self.free_rows.append(table.row)
        self.cache.release(table)
