"""How a model is divided among ranks. Ranks split outputs and never sums, so the bits are those of one rank."""

from dataclasses import dataclass

from engine.device.interface import Peers
from engine.parts.part import Axis, Weight
from engine.parts.spec import ModelSpec


@dataclass(frozen=True)
class Split:
    """One of `ranks` nearly equal runs."""

    rank: int = 0
    ranks: int = 1

    def edges(self, size: int) -> list[int]:
        return [size * rank // self.ranks for rank in range(self.ranks + 1)]

    def own(self, size: int) -> slice:
        return slice(*self.edges(size)[self.rank : self.rank + 2])


@dataclass(frozen=True)
class Sharding:
    """Tensor-parallel ranks split both parts of a block. Data-parallel ranks split the MLP, over all their tokens."""

    peers: Peers | None = None
    attention: Split = Split()
    mlp: Split = Split()

    @property
    def pools_tokens(self) -> bool:
        return self.mlp.ranks > self.attention.ranks

    def check(self, config: ModelSpec) -> None:
        config.check_ranks(self.attention.ranks, self.mlp.ranks)

    def split(self, axis: Axis | None) -> Split:
        return self.attention if axis == "attention" else self.mlp if axis == "mlp" else Split()

    def holds(self, weight: Weight) -> bool:
        """Whether this rank has any of it."""
        index, count = weight.expert or (0, 0)
        return not count or index in range(count)[self.split(weight.axis).own(count)]


WHOLE = Sharding()
