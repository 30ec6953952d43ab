"""The real scheduler and loop over an executor that has a cost model in place of a device."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from baton.sim.device import Host, Pass
from baton.sim.layout import Batch, Layout
from baton.sim.models import Model, Resolved, Violation
from engine.identity import NUMERICS_VERSION, Identity
from engine.limits import Limits
from engine.loop import Loop, OnWait
from engine.schedule.draft_length import AdaptiveDraftLength, DraftLength
from engine.schedule.plan import Masks, Plan, Result
from engine.schedule.scheduler import Planned, Scheduler

_LOAD_SECONDS = 0.05  # to replace the weights


@dataclass
class _Step:
    """It runs only when it is waited for: as late as a real device could."""

    engine: "SimulatedEngine"
    plan: Plan
    rows: Resolved
    batch: Batch
    launched: Pass | None
    masks: Masks = field(default_factory=dict)

    def drafts(self, on_wait: OnWait) -> list[list[int]]:
        return [[0] * (length - 1) for length in self.rows.lengths]

    def sample(self, masks: Masks) -> None:
        self.masks = masks

    def result(self, on_wait: OnWait) -> Result:
        engine, launched = self.engine, self.launched
        on_wait()
        if engine.host and launched:
            engine.host.wait_for(launched, on_wait)
        engine.uncommitted -= 1
        engine.last_batch = self.batch
        return Result(engine.model.run(self.plan, self.rows, self.masks), launched.seconds if launched else 0.0)


class _ReportingScheduler(Scheduler):
    on_commit: Callable[[list[str]], object] | None = None

    def commit(self, planned: Planned, result: Result) -> None:
        if not self.on_commit:
            return super().commit(planned, result)
        # A request has one block table, and a block table one place in a plan, however many tokens it gains.
        requests = sorted([table.seq.request.id for table in planned.tables if table.live])
        super().commit(planned, result)
        self.on_commit(requests)
        return None


class SimulatedEngine:
    """It is its own executor and page store. Without a `host`, steps take no time."""

    def __init__(
        self,
        layout: Layout,
        limits: Limits,
        model: Model,
        rng: Random,
        host: Host | None = None,
        draft_length: DraftLength | None = None,
    ) -> None:
        settings = layout.settings
        adapts = limits.drafts and not settings.speculation.draft_steps
        draft_length = draft_length or (
            AdaptiveDraftLength(limits.drafts)
            if adapts
            else DraftLength(min(settings.speculation.draft_steps or 0, limits.drafts))
        )
        self.identity = Identity(NUMERICS_VERSION, "simulated", "int64", limits.page_size, "model", "none", "", "0")
        reuses_pages = not settings.cache.disable_radix_cache
        self.scheduler = _ReportingScheduler(limits, self.identity.digest, draft_length, reuses_pages)
        self.loop = Loop(self.scheduler, self, overlap=not settings.schedule.disable_overlap_schedule)
        self.executor, self.model, self.host, self.limits = self, model, host, limits
        self.page_bytes = model.page_bytes
        self.counters: Counter[str] = Counter()
        self.idle_seconds = 0.0
        self.uncommitted = self.peak_pages = 0
        self.last_batch = Batch([], [], 0, 0, 0, 0)  # the latest to be committed
        self._layout, self._random = layout, rng.random
        self._lengths, self._drafts = [0] * limits.rows, [0] * limits.rows  # the FutureMap

    def keep_alive(self) -> None:
        pass

    def replace_weights(self, path: object, digest: str, on_wait: OnWait) -> None:
        """A digest is the number of the weights."""
        if self.uncommitted:
            raise Violation("weights were overwritten under a step")
        if self.host:
            self.host.wait_until(self.host.group.free_at)
            self.host.spend(_LOAD_SECONDS)
            on_wait()
        self.model.weights = int(digest)
        self.identity = replace(self.identity, checkpoint=digest)
        self.scheduler.change_weights(self.identity.digest)

    def launch(self, plan: Plan, after_pause: bool) -> _Step:
        self.uncommitted += 1
        self.peak_pages = max(self.peak_pages, self.scheduler.cache.pool.in_use)
        rows, decoding, outputs = self._resolve(plan)
        batch = Batch(rows.starts, rows.lengths, decoding, outputs, plan.draft_steps, sum(plan.rank_tokens))
        return _Step(self, plan, rows, batch, self.host.launch(batch) if self.host else None)

    def read_pages(self, pages: Sequence[int]) -> memoryview:
        if self.host:
            self.host.copy(len(pages) * self._layout.page_bytes)
        return self.model.read_pages(pages)

    def write_pages(self, pages: Sequence[int], data: memoryview) -> None:
        if self.host:
            self.host.copy(len(pages) * self._layout.page_bytes)
        self.model.write_pages(pages, data)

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
