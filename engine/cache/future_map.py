"""The FutureMap: what one step leaves on the device for the next, which the host has planned without knowing it."""

from engine.cache.workspace import Workspace
from engine.device.buffers import INT, Futures


class FutureMap:
    """Its methods issue kernels, so they can be captured. Each is a no-op for a batch with nothing for it."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self.slots = Futures(space.device.zeros, space.limits.rows)
        self.counts = space.device.zeros((space.limits.spans, 2), INT)  # each span's outputs and new tokens

    def resolve(self) -> None:
        """Give the spans whose start is unknown their place, and clear their slots."""
        self._space.device.resolve(self._space.batch.spans, self.slots)

    def publish(self) -> None:
        """Accept drafts, and store each row's new length."""
        self._space.device.publish(self.counts, self._space.samples, self._space.batch, self.slots)

    def stash(self, narrow: bool = False, floor: float | None = None) -> None:
        """Append the token just sampled, by the target or a drafter, to the next step's input."""
        self._space.device.stash(self._space.samples, self._space.batch, self.slots, narrow, floor)
