"""What the engine needs of a drafter. These base classes draft nothing: a plain decode is a step with no drafts."""

from collections.abc import Callable, Sequence

from engine.execute.future_map import FutureMap
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder, Tap
from engine.schedule.draft_length import DraftLength

Pass = Callable[[], object]


class Drafter:
    identity = ""  # of whatever it stores in pages
    tap: Tap | None = None  # sees the target's hidden states during its forward pass

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        """Kernel launches that bring the drafter's KV up to date and stash up to `steps` drafts for each row.

        They start with the spans covering what the target has just kept, and the token that it sampled.
        """
        return []


class DrafterSource:
    """A drafter before it is loaded: enough to size the pool."""

    most_steps = 0
    page_width = 0  # numbers that it stores for each token
    checkpoints: Sequence[Checkpoint] = ()

    def draft_length(self) -> DraftLength:
        return DraftLength()

    def load(self, target: Decoder) -> Drafter:
        return Drafter()
