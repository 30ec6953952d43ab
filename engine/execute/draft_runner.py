"""Runs a drafter's passes after a step's publish. It is the step's last reader, so it owns the WAR barrier."""

from functools import partial

from engine.cache.future_map import FutureMap
from engine.device.interface import Device, Event
from engine.execute.graphs import Launch, replayable
from engine.settings import ComputeSettings, SpeculationSettings
from engine.spec.drafter import Drafter


class DraftRunner:
    def __init__(
        self,
        device: Device,
        drafter: Drafter,
        futures: FutureMap,
        compute: ComputeSettings,
        speculation: SpeculationSettings,
    ) -> None:
        self._device, self._drafter, self._futures = device, drafter, futures
        self._records, self._as_one = not compute.disable_graph, speculation.speculative_draft_graph == "single"
        self._graphs: list[list[Launch]] = []  # for each number of drafts

    def prepare(self, most_steps: int) -> None:
        # Lengths in between use no other kernels.
        self._device.prepare(lambda: _launch_all(self._passes(most_steps) + self._passes(0)))
        self._graphs = [self._capture(steps) for steps in range(most_steps + 1)]

    def run(self, steps: int) -> Event | None:
        """Stash the sampled tokens and up to `steps` drafts for each row. Gives the step's `shared_read_done`."""
        for replay in self._graphs[steps]:
            replay()
        return self._device.forward_stream.record()

    def _passes(self, steps: int) -> list[Launch]:
        return [self._futures.stash, *self._drafter.passes(self._futures, steps)]

    def _capture(self, steps: int) -> list[Launch]:
        passes = self._passes(steps)
        if self._as_one:
            passes = [partial(_launch_all, passes)]
        return [replayable(self._device, launch, self._records) for launch in passes]


def _launch_all(passes: list[Launch]) -> None:
    for launch in passes:
        launch()
