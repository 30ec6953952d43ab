"""Drafting with a network: one pass for each draft, sampled with the target's own noise and truncation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.cache.workspace import Workspace
from engine.layers.decoder import Tap
from engine.spec.drafter import Drafter, Pass
from engine.weights.drafter import DrafterWeights


@dataclass(frozen=True)
class Stage:
    forward: Callable[[], object]  # computes the batch's KV
    logits: Callable[[], Tensor]  # of the batch's outputs, over the target's vocabulary


class ChainDrafter(Drafter):
    """Each of `stages` has KV of its own, so it runs over all new tokens, drafting or not.

    Drafts beyond them come from `repeat`, which shares the last stage's KV and runs over the newest draft alone.
    """

    def __init__(
        self,
        space: Workspace,
        weights: DrafterWeights,
        stages: Sequence[Stage],
        repeat: Stage | None,
        floor: float | None,
        tap: Tap | None = None,
    ) -> None:
        super().__init__(weights, tap)
        self._space, self._stages, self._repeat, self._floor = space, list(stages), repeat, floor

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        stages = self._stages + ([self._repeat] * (steps - len(self._stages)) if self._repeat else [])
        # With nothing to draft from it, the sampled token can wait for the next step, which covers it anyway.
        trim: list[Pass] = [] if steps else [partial(self._space.device.trim, self._space.batch.spans)]
        return trim + [
            partial(self._run, futures, stage, index, drafts=index < steps) for index, stage in enumerate(stages)
        ]

    def _run(self, futures: FutureMap, stage: Stage, index: int, drafts: bool) -> None:
        space = self._space
        space.device.layout(space.batch)
        stage.forward()
        if drafts:
            space.device.sample(space.samples, stage.logits(), space.batch)
            futures.stash(narrow=index + 1 >= len(self._stages), floor=self._floor)
