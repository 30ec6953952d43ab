"""The real scheduler and loop over an executor that has a cost model in place of a device."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from msgspec.structs import replace

from baton.sim.device import Pass, Timing
from baton.sim.hooks import NO_HOOKS, Hooks, StepReport
from baton.sim.layout import Batch, Layout
from baton.sim.models import Model, Resolved, Violation
from engine.identity import NUMERICS_VERSION, Identity
from engine.limits import Limits
from engine.loop import Loop, OnWait
from engine.machine.memory import MemoryTag
from engine.schedule.draft_length import AdaptiveDraftFloor, AdaptiveDraftLength, DraftLength
from engine.schedule.plan import Masks, Plan, Result
from engine.schedule.scheduler import Planned, Scheduler
from engine.schedule.sequence import BlockTable


@dataclass
class _Step:
    """It runs only when it is waited for: as late as a real device could."""

    engine: "SimulatedEngine"
    plan: Plan
    rows: Resolved
    batch: Batch
    launched: Pass
    masks: Masks = field(default_factory=dict)

    def drafts(self, on_wait: OnWait) -> list[list[int]]:
        return [[0] * (length - 1) for length in self.rows.lengths]

    def sample(self, masks: Masks) -> None:
        self.masks = masks

    def result(self, on_wait: OnWait) -> Result:
        engine, launched = self.engine, self.launched
        on_wait()
        engine.timing.wait_for(launched, on_wait)
        engine.uncommitted -= 1
        engine.last_batch = self.batch
        return Result(engine.model.run(self.plan, self.rows, self.masks), launched.seconds)


class _WatchedScheduler(Scheduler):
    def __init__(self, engine: "SimulatedEngine", draft_length: DraftLength, reuse_pages: bool) -> None:
        shares_cores = engine.hooks.shares_cores
        super().__init__(
            engine.limits, engine.identity.digest, draft_length, reuse_pages, shares_cores, engine.adapters
        )
        self._engine = engine

    def commit(self, planned: Planned, result: Result) -> None:
        engine, on_step = self._engine, self._engine.hooks.on_step
        # A request has one block table, and a block table one place in a plan, however many tokens it gains.
        requests = sorted([table.seq.request.id for table in planned.tables if table.live]) if on_step else []
        super().commit(planned, result)
        if on_step:
            on_step(StepReport(engine.name, engine.last_batch, requests))

    def _start(self, table: BlockTable) -> None:
        super()._start(table)
        self._engine.hooks.on_admit(self._engine.name, table.seq)


class SimulatedEngine:
    """It is its own executor and page store."""

    def __init__(
        self,
        layout: Layout,
        limits: Limits,
        model: Model,
        rng: Random,
        timing: Timing,
        name: str = "",
        hooks: Hooks = NO_HOOKS,
        draft_length: DraftLength | None = None,
    ) -> None:
        settings, steps = layout.settings, layout.settings.speculation.draft_steps or 0
        is_adaptive = limits.drafts and not steps
        if draft_length is None and is_adaptive and layout.drafts_by_floor:
            draft_length = AdaptiveDraftFloor(limits.drafts, limits.step_tokens)
        elif draft_length is None:
            draft_length = AdaptiveDraftLength(limits.drafts) if is_adaptive else DraftLength(min(steps, limits.drafts))
        limits = dataclasses.replace(limits, adapters=limits.adapters or 1 + layout.seed % 2)  # so that they run out
        self.adapters: set[str] = set()  # that are open
        self.executor, self.model, self.timing, self.limits = self, model, timing, limits
        self.name, self.hooks = name, hooks
        self.identity = Identity(NUMERICS_VERSION, "simulated", "int64", limits.page_size, "model", "none", "", "0")
        self.scheduler = _WatchedScheduler(self, draft_length, not settings.cache.disable_radix_cache)
        self.loop = Loop(self.scheduler, self, not settings.schedule.disable_overlap_schedule, timing.vote)
        self.page_bytes, self.rolling_page_bytes = model.page_bytes, model.rolling_page_bytes
        self.counters: Counter[str] = Counter()
        self.idle_seconds = 0.0
        self.released: set[MemoryTag] = set()
        self.uncommitted, self.peak_usage = 0, 0.0
        self.last_batch = Batch([], [], 0, 0, 0, 0)  # the latest to be committed
        self._layout, self._random = layout, rng.random
        self._lengths, self._drafts = [0] * limits.rows, [0] * limits.rows  # the FutureMap

    def keep_alive(self) -> None:
        pass

    def replace_weights(self, path: Path, digest: str, on_wait: OnWait) -> None:
        """A digest is the number of the weights."""
        if self.uncommitted:
            raise Violation("weights were overwritten under a step")
        self.timing.load_weights(on_wait)
        self.model.weights = int(digest)
        self.identity = replace(self.identity, checkpoint=digest)
        self.scheduler.change_weights(self.identity.digest)

    def release_memory(self, tag: MemoryTag, on_wait: OnWait) -> None:
        if self.uncommitted:
            raise Violation("memory was released under a step")
        if tag == "kv_cache":
            self.scheduler.vacate()
            self.model.lose_pages()
        self.released.add(tag)

    def resume_memory(self, on_wait: OnWait) -> None:
        self.timing.load_weights(on_wait)
        self.released.clear()

    def launch(self, plan: Plan, after_pause: bool) -> _Step:
        self._touch("weights", "kv_cache")
        if plan.adapters and (len(ids := set(plan.adapters) - {""}) > self.limits.adapters or not ids <= self.adapters):
            raise Violation("a step has more adapters than slots, or one that is not open")
        self.uncommitted += 1
        self.peak_usage = max(self.peak_usage, *(pool.in_use / pool.total for pool in self.scheduler.cache.pools))
        rows, decoding, outputs = self._resolve(plan)
        sizes = decoding, outputs, plan.draft_steps, sum(plan.rank_tokens)
        batch = Batch(rows.starts, rows.lengths, *sizes, plan.drafter_rests, plan.lags)
        return _Step(self, plan, rows, batch, self.timing.launch(batch))

    def read_pages(self, pages: Sequence[int], rolling: bool = False) -> memoryview:
        self._touch("kv_cache")
        self.timing.copy(len(pages) * self._layout.nominal_bytes[rolling])
        return self.model.read_pages(pages, rolling)

    def write_pages(self, pages: Sequence[int], data: memoryview, rolling: bool = False) -> None:
        self._touch("kv_cache")
        self.timing.copy(len(pages) * self._layout.nominal_bytes[rolling])
        self.model.write_pages(pages, data, rolling)

    def _touch(self, *tags: MemoryTag) -> None:
        if not self.released.isdisjoint(tags):
            raise Violation("memory was used while it was released")

    def _resolve(self, plan: Plan) -> tuple[Resolved, int, int]:
        """Where each row starts and how many of its drafts pass; then how many rows decode, and their logits."""
        ends, drafts, random = self._lengths, self._drafts, self._random
        acceptance, proposal, speculates = self._layout.acceptance, self._layout.proposal, self.limits.drafts
        starts, lengths, accepted = [], [], [0] * len(plan.work)
        decoding = outputs = 0
        for index, work in enumerate(plan.work):
            row, start, length = work.row, work.start, work.length
            if start is None:
                start, passed = ends[row], 0
                if length > 1:
                    length = min(length, 1 + drafts[row])
                    while passed < length - 1 and random() < acceptance:
                        passed += 1
                    accepted[index] = passed
                ends[row] = start + 1 + passed
                decoding += 1
                outputs += length
            else:
                ends[row] = start + length
                outputs += work.outputs
            if speculates:
                drafts[row] = plan.draft_steps if random() < proposal else 0
            starts.append(start)
            lengths.append(length)
        return Resolved(starts, lengths, accepted), decoding, outputs
