"""An MLP, gated or not. Ranks divide the outputs of both its matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.activation import SILU, Activation
from engine.parts.feed_forward import Body
from engine.parts.naming import Fused, stacked
from engine.parts.part import Buffer, Stack, Weight, residual, weight

if TYPE_CHECKING:
    from torch import Tensor

    from engine.parts.feed_forward import Compute


@dataclass(frozen=True)
class Mlp(Body):
    prefix: str
    hidden: int
    size: int  # of its inner layer
    gating: Activation = SILU
    multiplier: float = 1.0  # on its output
    fuses_gate_up: bool = False  # checkpoints have one tensor for the two

    def weights(self) -> list[Weight]:
        shape = self.size, self.hidden
        names = ("gate", "up") if self.gating.gated else ("up",)
        gate_up = tuple((f"{self.prefix}{name}_proj.weight", shape) for name in names)
        down = weight(f"{self.prefix}down_proj.weight", self.hidden, self.size, axis="mlp")
        return [Weight(gate_up, "mlp", gated=self.gating.gated), down]

    def fused(self) -> dict[str, Fused]:
        return {f"{self.prefix}gate_up_proj.weight": stacked(self.weights()[0].tensors)} if self.fuses_gate_up else {}

    def buffers(self) -> list[Buffer]:
        return [Buffer("inner", self.size, rounded=True, pooled=True)]

    def gathered(self) -> list[Buffer]:
        return [*self.buffers(), residual(self.hidden)]

    def compute(self, stack: Stack) -> Compute:
        (gate_up, down), (inner,) = map(stack.linear, self.weights()), map(stack.buffer, self.buffers())
        own_inner, own = stack.own("mlp", self.size), stack.own("mlp", self.hidden)

        def compute(out: Tensor, x: Tensor, residual: Tensor, count: Tensor, add: bool) -> None:
            gate_up(inner[:, own_inner], x, count, activation=self.gating)
            stack.gather_columns("mlp", inner, count)
            down(out[:, own], inner, count, add=add, scale=self.multiplier)
            stack.gather_columns("mlp", out, count)

        return compute
