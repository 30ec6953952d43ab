"""Which layers of a model choose experts, and how one position's choices are written down."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from engine.parts.experts import Experts
from engine.parts.feed_forward import FeedForward
from engine.parts.part import Piece
from engine.parts.spec import ModelSpec
from engine.parts.wrapped import Wrapper


@dataclass(frozen=True)
class RoutingLayout:
    """A position's row has the ids of its experts, rising, for each layer that has any."""

    depth: int
    layers: dict[int, Experts]
    per_token: int
    dtype: np.dtype  # the narrowest that holds every id

    @classmethod
    def of(cls, config: ModelSpec) -> Self | None:
        """None for a dense model."""
        layers = {index: each for index, layer in enumerate(config.layers) for part in layer for each in _inside(part)}
        if not layers:
            return None
        ((count, per_token),) = {(each.count, each.per_token) for each in layers.values()}
        return cls(config.depth, layers, per_token, np.min_scalar_type(count - 1))

    def unpack(self, rows: bytes | bytearray, count: int) -> np.ndarray:
        """The first `count` rows as [position, layer, expert], with zeros for the layers that have no experts."""
        held = np.frombuffer(rows, self.dtype).reshape(-1, len(self.layers), self.per_token)[:count]
        whole = np.zeros((len(held), self.depth, self.per_token), self.dtype)
        whole[:, list(self.layers)] = held
        return whole


def _inside(piece: Piece) -> Iterator[Experts]:
    if isinstance(piece, Experts):
        yield piece
    elif isinstance(piece, Wrapper):
        yield from _inside(piece.body)
    elif isinstance(piece, FeedForward):
        for body in piece.bodies:
            yield from _inside(body)
