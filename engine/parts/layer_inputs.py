"""Per-layer embeddings: each token brings a small vector for every layer, which gates a branch there.

Every rank has all of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.activation import Activation
from engine.parts.part import Bound, Buffer, Norm, Part, Stack, Weight, weight

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LayerInputs(Part):
    """Makes the vectors, from a table and from the token's embedding."""

    table: str
    projection: str
    norm: Norm  # as wide as one layer's vector
    vocab_size: int
    hidden: int
    layers: int

    def weights(self) -> list[Weight]:
        width = self.layers * self.norm.size
        table = Weight(((self.table, (self.vocab_size, width)),), use=0, by_token=True)
        return [table, weight(self.projection, width, self.hidden), self.norm.weight]

    def buffers(self) -> list[Buffer]:
        return [Buffer(name, self.layers * self.norm.size) for name in ("layer inputs", "projected layer inputs")]

    def bind(self, stack: Stack) -> Bound:
        device, embed, projection = stack.device, stack.embed(self.weights()[0]), stack.linear(self.weights()[1])
        vectors, projected = map(stack.buffer, self.buffers())

        def run(x: Tensor, count: Tensor, outputs_only: bool) -> None:
            embed(vectors)
            device.multiply(vectors, vectors, math.sqrt(self.norm.size), count)
            projection(projected, x, count, scale=1 / math.sqrt(self.hidden))
            for out, each in zip(vectors.chunk(self.layers, 1), projected.chunk(self.layers, 1), strict=True):
                device.rms_norm(out, each, stack.vector(self.norm), self.norm.eps, count, add=True)
            device.multiply(vectors, vectors, math.sqrt(0.5), count)

        return Bound(run)


@dataclass(frozen=True)
class LayerInputGate(Part):
    """x += post_norm(projection(gating(gate(x), the layer's vector)))"""

    inputs: LayerInputs
    index: int
    gate: str
    projection: str
    post_norm: Norm
    gating: Activation

    def weights(self) -> list[Weight]:
        size, hidden = self.inputs.norm.size, self.inputs.hidden
        return [weight(self.gate, size, hidden), weight(self.projection, hidden, size), self.post_norm.weight]

    def buffers(self) -> list[Buffer]:
        size = self.inputs.norm.size
        return [Buffer("layer input", size), Buffer("gated layer input", size), Buffer("branch", self.inputs.hidden)]

    def bind(self, stack: Stack) -> Bound:
        device, activation = stack.device, self.gating
        gate, projection = map(stack.linear, self.weights()[:2])
        vectors = stack.buffer(self.inputs.buffers()[0]).chunk(self.inputs.layers, 1)[self.index]
        picked, gated, branch = map(stack.buffer, self.buffers())

        def run(x: Tensor, count: Tensor, outputs_only: bool) -> None:
            if outputs_only:
                device.gather(picked, vectors, stack.batch.output_index, count)
            gate(gated, x, count)
            device.multiply(gated, gated, picked if outputs_only else vectors, count, activation)
            projection(branch, gated, count)
            device.rms_norm(x, branch, stack.vector(self.post_norm), self.post_norm.eps, count, add=True)

        return Bound(run)
