"""Bodies that put small matrices around another body. Every rank has all of those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.activation import SIGMOID
from engine.parts.feed_forward import Body
from engine.parts.naming import Fused
from engine.parts.part import Buffer, Stack, Weight, weight

if TYPE_CHECKING:
    from torch import Tensor

    from engine.parts.feed_forward import Compute


@dataclass(frozen=True)
class Wrapper(Body):
    body: Body
    hidden: int

    def fused(self) -> Mapping[str, Fused]:
        return self.body.fused()

    def gathered(self) -> Iterable[Buffer]:
        return self.body.gathered()

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        self.body.check(attention_ranks, mlp_ranks)


@dataclass(frozen=True)
class Gated(Wrapper):
    """sigmoid(gate(x)) * body(x), with one number for each token."""

    gate: str

    def weights(self) -> list[Weight]:
        return [weight(self.gate, 1, self.hidden), *self.body.weights()]

    def buffers(self) -> list[Buffer]:
        return [Buffer("gate", 1, pooled=True), Buffer("ungated", self.hidden, pooled=True), *self.body.buffers()]

    def compute(self, stack: Stack) -> Compute:
        device, body, projection = stack.device, self.body.compute(stack), stack.linear(self.weights()[0])
        gate, ungated = map(stack.buffer, self.buffers()[:2])

        def compute(out: Tensor, x: Tensor, residual: Tensor, count: Tensor, add: bool) -> None:
            body(ungated, x, residual, count, False)
            projection(gate, x, count)
            device.multiply(out, gate, ungated, count, SIGMOID, add=add)

        return compute


@dataclass(frozen=True)
class Narrowed(Wrapper):
    """up(body(down(x))), for a body that works on fewer numbers."""

    width: int
    down: str
    up: str

    def weights(self) -> list[Weight]:
        own = weight(self.down, self.width, self.hidden), weight(self.up, self.hidden, self.width)
        return [*own, *self.body.weights()]

    def buffers(self) -> list[Buffer]:
        own = Buffer("narrow", self.width, rounded=True, pooled=True), Buffer("narrow result", self.width, pooled=True)
        return [*own, *self.body.buffers()]

    def compute(self, stack: Stack) -> Compute:
        body, (down, up) = self.body.compute(stack), map(stack.linear, self.weights()[:2])
        narrow, result = map(stack.buffer, self.buffers()[:2])

        def compute(out: Tensor, x: Tensor, residual: Tensor, count: Tensor, add: bool) -> None:
            down(narrow, x, count)
            body(result, narrow, residual, count, False)
            up(out, result, count, add=add)

        return compute
