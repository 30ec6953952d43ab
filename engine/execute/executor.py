"""Runs plans on a device: forward, sample, publish, draft, stash. The host never waits inside a launch."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from engine.device.interface import Event
from engine.execute.barrier import Barrier
from engine.execute.draft_runner import DraftRunner
from engine.execute.future_map import FutureMap
from engine.execute.graphs import replayable
from engine.execute.rows import row_writes
from engine.execute.staging import Staging
from engine.model.decoder import Decoder
from engine.schedule.plan import Plan, Result
from engine.settings import Settings
from engine.spec.drafter import Drafter

POLL_SECONDS = 0.01


@dataclass
class DeviceStep:
    executor: "DeviceExecutor"
    plan: Plan
    staging: Staging
    writes: list[tuple[Tensor, Tensor]]  # alive until the device has copied them
    after_pause: bool
    started: Event
    publish_ready: Event
    done: Event

    def result(self, meanwhile: Callable[[], object]) -> Result:
        while not self.publish_ready.wait(POLL_SECONDS):
            meanwhile()
        return self.executor.collect(self)


class DeviceExecutor:
    def __init__(self, target: Decoder, drafter: Drafter, settings: Settings) -> None:
        self.space = space = target.space
        self.device = device = space.device
        self.counters: Counter[str] = Counter()
        self.idle_seconds = 0.0
        self.futures = FutureMap(space)
        self.barrier = Barrier(device, self.counters)
        self.draft_runner = DraftRunner(device, drafter, self.futures, settings)
        self._stagings = cycle([Staging(space, self.futures), Staging(space, self.futures)])
        self._committed: DeviceStep | None = None
        logits = space.per_output(target.weights.config.vocab_size)

        def forward() -> None:
            self.futures.resolve()
            device.layout(space.batch)
            target.forward(drafter.tap)
            target.project(logits)

        def sample() -> None:
            device.sample(space.samples, logits, space.batch)
            self.futures.publish()

        self._forward = replayable(device, forward, not settings.disable_graph)
        self._sample = replayable(device, sample, not settings.disable_graph)

    def launch(self, plan: Plan, after_pause: bool) -> DeviceStep:
        stream, staging = self.device.forward_stream, next(self._stagings)
        writes = list(row_writes(plan, self.space.batch.rows))
        if writes:
            self._write_rows(writes)
        started = stream.record()
        staging.upload(plan)
        self._forward()
        self._sample()
        staging.download(plan)
        publish_ready = stream.record()
        shared_read_done = self.draft_runner.run(plan.draft_steps)
        self.barrier.arm(shared_read_done)
        done = shared_read_done or stream.record()
        return DeviceStep(self, plan, staging, writes, after_pause, started, publish_ready, done)

    def collect(self, step: DeviceStep) -> Result:
        seconds = step.publish_ready.seconds_since(step.started)
        if previous := self._committed:
            seconds += previous.done.seconds_since(previous.publish_ready)
            if not step.after_pause:
                self.idle_seconds += step.started.seconds_since(previous.done)
        self._committed = step
        return Result(step.staging.outcomes(step.plan), seconds)

    @property
    def page_bytes(self) -> int:
        return self.space.pages.shape[1] * self.device.dtype.itemsize

    def read_pages(self, pages: Sequence[int]) -> memoryview:
        """The bytes of sealed pages."""
        staged = torch.empty((len(pages), self.space.pages.shape[1]), dtype=self.device.dtype)
        self._copy_pages([(staged[index], self.space.pages[page]) for index, page in enumerate(pages)])
        return staged.view(-1).view(torch.uint8).numpy().data

    def write_pages(self, pages: Sequence[int], data: memoryview) -> None:
        """Fill pages that no uncommitted step has used."""
        staged = torch.frombuffer(data, dtype=self.device.dtype).view(-1, self.space.pages.shape[1])
        self._copy_pages([(self.space.pages[page], staged[index]) for index, page in enumerate(pages)])

    def _copy_pages(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        stream = self.device.copy_stream
        if self._committed:  # its drafter may still be at work; the step in flight runs on undisturbed
            stream.wait(self._committed.done)
        for target, source in pairs:
            stream.copy(target, source)
        stream.record().wait()

    def _write_rows(self, writes: list[tuple[Tensor, Tensor]]) -> None:
        stream = self.device.schedule_stream
        self.barrier.hold(stream)
        for target, source in writes:
            stream.copy(target, source)
        self.device.forward_stream.wait(stream.record())
