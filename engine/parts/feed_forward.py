"""The second half of a layer: MLPs and experts side by side, between norms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.parts.naming import Fused
from engine.parts.part import Bound, Buffer, Norm, Part, Piece, Stack, Weight, weights_of

if TYPE_CHECKING:
    from torch import Tensor

    # Takes where its result goes, its input, the residual, the live rows, and whether to add to what is there.
    Compute = Callable[[Tensor, Tensor, Tensor, Tensor, bool], None]


class Body(Piece):
    @abstractmethod
    def compute(self, stack: Stack) -> Compute: ...


@dataclass(frozen=True)
class FeedForward(Part, Body):
    """x += post_norm(the sum of each body(norm(x))). A body with norms of its own is again one of these."""

    hidden: int
    bodies: tuple[Body, ...]
    norm: Norm | None
    post_norm: Norm | None = None

    axis = "mlp"

    def weights(self) -> list[Weight]:
        return weights_of(self.norm, self.post_norm) + [each for body in self.bodies for each in body.weights()]

    def fused(self) -> dict[str, Fused]:
        return {name: fused for body in self.bodies for name, fused in body.fused().items()}

    def buffers(self) -> list[Buffer]:
        inside = [each for body in self.bodies for each in body.buffers()]
        return [self._normed, *([self._sum] if self.post_norm else []), *inside]

    def gathered(self) -> list[Buffer]:
        return [each for body in self.bodies for each in body.gathered()]

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        for body in self.bodies:
            body.check(attention_ranks, mlp_ranks)

    def bind(self, stack: Stack) -> Bound:
        compute = self.compute(stack)
        run = stack.pooled(lambda x, count: compute(x, x, x, count, True))
        return Bound(lambda x, count, outputs_only: run(x, count))

    def compute(self, stack: Stack) -> Compute:
        device, bodies = stack.device, [body.compute(stack) for body in self.bodies]
        normed, total = stack.buffer(self._normed), stack.buffer(self._sum) if self.post_norm else None

        def compute(out: Tensor, x: Tensor, residual: Tensor, count: Tensor, add: bool) -> None:
            if self.norm:
                device.rms_norm(normed, x, stack.vector(self.norm), self.norm.eps, count)
            target, adds = (out, add) if total is None else (total, False)
            for index, body in enumerate(bodies):
                body(target, normed if self.norm else x, residual, count, adds or index > 0)
            if self.post_norm:
                device.rms_norm(out, target, stack.vector(self.post_norm), self.post_norm.eps, count, add=add)

        return compute

    @property
    def _normed(self) -> Buffer:
        return Buffer("normed", self.hidden, rounded=True, pooled=True)

    @property
    def _sum(self) -> Buffer:
        is_outer = any(isinstance(body, FeedForward) for body in self.bodies)
        return Buffer("sum of branches" if is_outer else "branch", self.hidden, pooled=True)
