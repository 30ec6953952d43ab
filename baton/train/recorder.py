"""Keeps the target's hidden states while the engine generates, so that training never runs the target."""

import torch
from torch import Tensor

from engine.layers.decoder import Decoder
from engine.spec.drafter import Drafter, DrafterSource


class Recorder(DrafterSource):
    """A drafter that only listens. It needs overlap and the prefix cache off, or it would miss tokens."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        """`layers` are numbered as for a `Tap`."""
        super().__init__()
        self._layers = layers

    def load(self, target: Decoder) -> Drafter:
        self._space = space = target.space
        width = len(self._layers) * target.weights.config.hidden_size
        self._tapped = space.per_token(width)
        self._rows = torch.empty(space.limits.rows, space.limits.row_length, width, dtype=torch.bfloat16)
        return Drafter(tap=self._tap)

    def collect(self) -> None:
        """File the last step's states under their rows and positions."""
        batch = self._space.batch
        count = int(batch.token_count)
        self._rows[batch.token_rows[:count].cpu(), batch.positions[:count].cpu()] = (
            self._tapped[:count].bfloat16().cpu()
        )

    def states(self, row: int, positions: int) -> Tensor:
        return self._rows[row, :positions].clone()

    def _tap(self, layer: int, residual: Tensor) -> None:
        for wanted, part in zip(self._layers, self._tapped.chunk(len(self._layers), dim=1), strict=True):
            if wanted == layer:
                self._space.device.gather(part, residual, None, self._space.batch.token_count)
