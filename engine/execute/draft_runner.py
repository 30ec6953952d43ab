"""Runs a drafter's passes after a step's publish. It is the step's last reader, so it owns the WAR barrier."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.device.interface import Device, Event
from engine.schedule.plan import Plan
from engine.spec.drafter import Drafter, Pass

Capture = Callable[[Pass], Pass]


class DraftRunner:
    def __init__(self, device: Device, drafter: Drafter, futures: FutureMap, capture: Capture, as_one: bool) -> None:
        """With `as_one`, a step's passes are one graph."""
        self._device, self._drafter, self._futures = device, drafter, futures
        self._capture, self._as_one = capture, as_one
        self._graphs: dict[int | None, list[Pass]] = {}  # for each number of drafts

    def prepare(self, most_steps: int) -> None:
        # Lengths in between use no other kernels.
        self._device.prepare(lambda: _launch_all(self._passes(most_steps) + self._passes(0)))
        self._graphs = {steps: self._graphs_for(steps) for steps in (None, *range(most_steps + 1))}

    def row_writes(self, plan: Plan) -> Iterable[tuple[Tensor, Tensor]]:
        return self._drafter.row_writes(plan)

    def run(self, steps: int | None) -> Event | None:
        """Stash the sampled tokens and up to `steps` drafts for each row. Gives the step's `shared_read_done`.

        With None, the drafter rests.
        """
        for replay in self._graphs[steps]:
            replay()
        return self._device.forward_stream.record()

    def _passes(self, steps: int | None) -> list[Pass]:
        drafting = [] if steps is None else self._drafter.passes(self._futures, steps)
        return [*self._drafter.learning(self._futures), self._futures.stash, *drafting]

    def _graphs_for(self, steps: int | None) -> list[Pass]:
        passes = self._passes(steps)
        return list(map(self._capture, [partial(_launch_all, passes)] if self._as_one else passes))


def _launch_all(passes: list[Pass]) -> None:
    for launch in passes:
        launch()
