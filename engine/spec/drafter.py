"""What the engine needs of a drafter. These base classes draft nothing: a plain decode is a step with no drafts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from engine.cache.future_map import FutureMap
from engine.layers.decoder import Decoder, Tap
from engine.limits import Limits
from engine.schedule.draft_length import MOST_ADAPTIVE_STEPS, MOST_STEPS, AdaptiveDraftLength, DraftLength
from engine.schedule.plan import Plan
from engine.weights.checkpoint import Checkpoint
from engine.weights.drafter import DrafterWeights

Pass = Callable[[], object]

# When the length adapts, a row stops drafting once the drafter itself gives its chain less of a chance than this.
CONFIDENCE_FLOOR = math.log(0.15)


@dataclass(eq=False)
class Drafter:
    weights: DrafterWeights | None = None
    tap: Tap | None = None  # sees the target's hidden states during its forward pass

    def row_writes(self, plan: Plan) -> Iterable[tuple[Tensor, Tensor]]:
        """(target, source) pairs to copy behind the WAR barrier, after the rows' own."""
        return ()

    def learning(self, futures: FutureMap) -> list[Pass]:
        """Kernel launches that follow every step's publish, even while the drafter rests."""
        return []

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        """Kernel launches that bring the drafter's KV up to date and stash up to `steps` drafts for each row.

        They start with the spans covering what the target has just kept, and the token that it sampled.
        """
        return []


class DrafterSource:
    """A drafter before it is loaded: enough to size the pool."""

    page_width = 0  # numbers that it stores for each token
    checkpoints: Sequence[Checkpoint] = ()

    def __init__(self, steps: int | None = 0, most: int = MOST_ADAPTIVE_STEPS) -> None:
        """With `steps` None, the length adapts up to `most`."""
        self.adapts = steps is None
        self.most_steps = min(most, MOST_STEPS) if steps is None else steps
        self.floor = CONFIDENCE_FLOOR if self.adapts else None

    def draft_length(self, limits: Limits) -> DraftLength:
        return AdaptiveDraftLength(self.most_steps) if self.adapts else DraftLength(self.most_steps)

    def load(self, target: Decoder) -> Drafter:
        return Drafter()
