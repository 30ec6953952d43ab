"""Runs plans on a device: forward, sample, publish, draft, stash. The host never waits inside a launch."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import cycle, product
from pathlib import Path

import torch
from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.device.interface import Event, Stream
from engine.execute.barrier import Barrier
from engine.execute.details import DetailCopy, DetailReader
from engine.execute.draft_runner import Capture, DraftRunner
from engine.execute.expert_log import ExpertCopy, ExpertLog
from engine.execute.masking import Layout, Masker
from engine.execute.rows import row_writes
from engine.execute.staging import Staging
from engine.layers.decoder import Decoder
from engine.loop import POLL_SECONDS, OnWait
from engine.machine.memory import MemoryTag, return_freed_memory
from engine.parts.routing_layout import RoutingLayout
from engine.schedule.plan import Masks, Plan, Result
from engine.settings import ComputeSettings, SpeculationSettings
from engine.spec.drafter import Drafter
from engine.trace.tracer import NO_TRACER, Tracer
from engine.weights.checkpoint import LazyTensor, list_file

# Gives a function to call after each poll of one wait. A group's raises if the wait can never end.
Watchdog = Callable[[], Callable[[], None]]


@dataclass
class DeviceStep:
    executor: "DeviceExecutor"
    plan: Plan
    staging: Staging
    copies: list[tuple[Tensor, Tensor]]  # alive until the device has made them
    after_pause: bool
    layout: Layout | None
    started: Event
    experts: ExpertCopy | None = None
    details: DetailCopy | None = None
    publish_ready: Event = field(init=False)
    done: Event = field(init=False)

    def drafts(self, on_wait: OnWait) -> list[list[int]]:
        assert self.layout, "only a plan with masked rows asks"
        self.executor.wait(self.layout.ready, on_wait)
        return self.layout.drafts()

    def sample(self, masks: Masks) -> None:
        with self.executor.tracer.host("launch sample"):
            self.executor.sample(self, masks)

    def result(self, on_wait: OnWait) -> Result:
        on_wait()
        self.executor.wait(self.publish_ready, on_wait)
        with self.executor.tracer.host("collect"):
            return self.executor.collect(self)


class DeviceExecutor:
    def __init__(
        self,
        target: Decoder,
        drafter: Drafter,
        compute: ComputeSettings,
        speculation: SpeculationSettings,
        tracer: Tracer = NO_TRACER,
        watchdog: Watchdog = lambda: lambda: None,
    ) -> None:
        self.space = space = target.space
        self.device = device = space.device
        self.counters: Counter[str] = Counter()
        self.idle_seconds = 0.0
        self.released: set[MemoryTag] = set()
        self.tracer, self._watchdog = tracer, watchdog
        self.futures = FutureMap(space)
        self.barrier = Barrier(device, self.counters)
        # Kernels read their sizes from device memory, so one graph serves every batch.
        capture: Capture = (lambda launch: launch) if compute.disable_graph else device.capture
        as_one = speculation.speculative_draft_graph == "single"
        self.draft_runner = DraftRunner(device, drafter, self.futures, capture, as_one)
        self._stagings = cycle([Staging(space, self.futures), Staging(space, self.futures)])
        self._committed: DeviceStep | None = None
        self._uploads: deque[tuple[Event, Tensor]] = deque()  # pages, alive until the device has copied them
        logits = space.per_output(target.weights.config.vocab_size)
        self._masker = Masker(space, logits)
        self._reader = DetailReader(space, logits.shape[1])
        routed = RoutingLayout.of(target.weights.config)
        self._experts = ExpertLog(target, routed) if routed else None

        def lay_out() -> None:
            self.futures.resolve()
            device.layout(space.batch)

        def forward(adapts: bool = False, logs: bool = False) -> None:
            with target.deltas.applied() if adapts and target.deltas else nullcontext():
                target.forward(self._experts.tap(drafter.tap) if logs and self._experts else drafter.tap)
                target.project(logits)

        def capture_forward(adapts: bool, logs: bool) -> Callable[[], object]:
            """Adapters and the log of experts have graphs of their own, so other steps pay nothing for them."""
            if not (adapts or logs):
                return self._forward
            device.prepare(launch := partial(forward, adapts, logs))
            return capture(launch)

        def sample() -> None:
            device.sample(space.samples, logits, space.batch, self._reader.details)
            self.futures.publish()

        device.limit_rows(space.limits.pass_tokens * space.limits.pooled_ranks)
        launches = lay_out, forward, self._masker.restrict, sample
        device.prepare(lambda: [launch() for launch in launches])
        self.draft_runner.prepare(space.limits.drafts)
        self._lay_out, self._forward, self._restrict, self._sample = map(capture, launches)
        self.slots, self._forward_with = target.deltas and target.deltas.slots, cache(capture_forward)
        for adapts, logs in product({False, space.limits.reserves_adapters}, {False, bool(self._experts)}):
            self._forward_with(adapts, logs)

    def wait(self, event: Event, on_wait: OnWait = lambda: None) -> None:
        check = self._watchdog()
        with self.tracer.waiting("wait"):
            while not event.wait(POLL_SECONDS):
                on_wait()
                check()

    def wait_until_idle(self, on_wait: OnWait = lambda: None) -> None:
        """A drafter outlasts its step's commit."""
        self.wait(self.device.forward_stream.record(), on_wait)

    def keep_alive(self) -> None:
        """Called at each heartbeat, for an executor that other ranks are waiting on."""

    @contextmanager
    def loading(self, path: Path | None, digest: str, restores: bool) -> Iterator[list[LazyTensor]]:
        """Gives an update's tensors, if there is one. Within the context, the caller calls `LiveWeights.load`."""
        yield list_file(path) if path else []

    def release(self, tag: MemoryTag, on_wait: OnWait = lambda: None) -> None:
        """Every step must be committed."""
        for stream in (self.device.forward_stream, self.device.copy_stream):
            self.wait(stream.record(), on_wait)
        self._release_uploads()
        self.device.release(tag)
        self.released.add(tag)
        if tag == "weights" and self.slots:
            self.slots.forget()
        return_freed_memory()

    def resume(self) -> None:
        while self.released:
            self.device.resume(self.released.pop())

    def launch(self, plan: Plan, after_pause: bool) -> DeviceStep:
        with self.tracer.launch(plan, after_pause):
            return self._launch(plan, after_pause)

    def _launch(self, plan: Plan, after_pause: bool) -> DeviceStep:
        staging, writes = next(self._stagings), list(row_writes(plan, self.space.batch.rows))
        writes += self.draft_runner.row_writes(plan)
        if writes:
            self._write_rows(writes)
        staging.upload(plan)
        self._release_uploads()
        if (adapts := bool(plan.adapters or plan.rank_adapters)) and self.slots:
            self.slots.assign([work.row for work in plan.work], plan.adapters or [""] * len(plan.work))
        self.device.expect(max(plan.tokens, sum(plan.rank_tokens)))
        self._lay_out()
        layout = Layout(self.space, plan) if plan.masked else None
        experts = self._experts.copy_for(plan) if self._experts else None
        forward = self._forward_with(adapts, bool(experts))
        started = self.device.forward_stream.record()  # any earlier, and a wait for the host would count as work
        with self.tracer.queued("forward", "forward pass"):
            forward()
        return DeviceStep(self, plan, staging, writes, after_pause, layout, started, experts)

    def sample(self, step: DeviceStep, masks: Masks) -> None:
        stream = self.device.forward_stream
        if step.layout and masks:
            step.copies += self._masker.upload(step.layout, masks)
            self._restrict()
        with self.tracer.queued("forward", "sample and publish"):
            self._sample()
        step.staging.download(step.plan)
        step.details = self._reader.download(step.plan)
        if self._experts and step.experts:
            self._experts.download(step.experts)
        step.publish_ready = stream.record()
        self.device.expect(step.plan.tokens + sum(step.plan.lags) + len(step.plan.work) * (step.plan.draft_steps + 1))
        with self.tracer.queued("forward", "draft and stash"):
            shared_read_done = self.draft_runner.run(None if step.plan.drafter_rests else step.plan.draft_steps)
        self.barrier.arm(shared_read_done)
        step.done = shared_read_done or stream.record()

    def collect(self, step: DeviceStep) -> Result:
        seconds = step.publish_ready.seconds_since(step.started)
        if previous := self._committed:
            seconds += previous.done.seconds_since(previous.publish_ready)
            if not step.after_pause:
                self.idle_seconds += step.started.seconds_since(previous.done)
        self._committed = step
        outcomes = step.staging.outcomes(step.plan, step.details)
        return Result(step.experts.added_to(step.plan, outcomes) if step.experts else outcomes, seconds)

    @property
    def page_bytes(self) -> int:
        return self.space.kv.whole_width * self.space.kv.pages.itemsize

    @property
    def rolling_page_bytes(self) -> int:
        return self.space.rolling.whole_width * self.space.rolling.pages.itemsize

    def read_pages(self, pages: Sequence[int], rolling: bool = False) -> memoryview:
        """The bytes of sealed pages."""
        with self.tracer.host("KV send", len(pages)):
            return self.load_pages(pages, rolling).view(-1).view(torch.uint8).numpy().data

    def write_pages(self, pages: Sequence[int], data: memoryview, rolling: bool = False) -> None:
        """Fill pages that no uncommitted step has used. The host does not wait, and must leave `data` as it is."""
        with self.tracer.host("KV receive", len(pages)):
            dtype = self.space.memory(rolling).pages.dtype
            self.store_pages(pages, torch.frombuffer(data, dtype=dtype).view(len(pages), -1), rolling)

    def settle_pages(self) -> None:
        """Wait for what committed steps and earlier copies do to pages, so that a peer may read or write them."""
        self.wait(self._page_stream().record())

    def load_pages(self, pages: Sequence[int], rolling: bool) -> Tensor:
        stream = self._page_stream()
        with self.tracer.queued("copy", "copies", len(pages)):
            staged = stream.download_rows(self.space.memory(rolling).pages, pages)
        self.wait(stream.record())
        return staged

    def store_pages(self, pages: Sequence[int], staged: Tensor, rolling: bool) -> None:
        self._release_uploads()
        stream = self._page_stream()
        with self.tracer.queued("copy", "copies", len(pages)):
            stream.upload_rows(self.space.memory(rolling).pages, pages, staged)
        self._uploads.append((copied := stream.record(), staged))
        self.device.forward_stream.wait(copied)

    def _page_stream(self) -> Stream:
        stream = self.device.copy_stream
        if self._committed:  # its drafter may still be at work; the step in flight runs on undisturbed
            stream.wait(self._committed.done)
        return stream

    def _release_uploads(self) -> None:
        while self._uploads and self._uploads[0][0].wait(0):
            self._uploads.popleft()

    def _write_rows(self, writes: list[tuple[Tensor, Tensor]]) -> None:
        stream = self.device.schedule_stream
        self.barrier.hold(stream)
        with self.tracer.queued("schedule", "copies", len(writes)):
            for target, source in writes:
                stream.copy(target, source)
        self.device.forward_stream.wait(stream.record())
