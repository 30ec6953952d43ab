"""Layers that keep a state of fixed size in place of KV: Gated DeltaNet and Mamba-2. Ranks divide the heads.

Both are one recurrence, which `engine.device.buffers.Recurrence` states. Mamba's C, B and x are its queries, keys and
values, and its groups are the key heads. If there is only one, every rank computes it.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, ClassVar

from engine.activation import SILU
from engine.errors import LaunchError
from engine.parts.naming import Fused, stacked
from engine.parts.part import Axis, Bound, Buffer, Cache, Norm, Part, Stack, Weight, residual, weight, weights_of

if TYPE_CHECKING:
    from torch import Tensor

_KEYS = "query", "key"


@dataclass(frozen=True)
class Recurrence(Part):
    prefix: str
    hidden: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    norm: Norm  # of its input
    output_norm: Norm
    biases: bool = False  # of both projections
    convolution_bias: bool = False
    least_step: float = 0.0
    most_step: float = math.inf
    multiplier: float = 1.0  # on its output

    delta_rule: ClassVar[bool]

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def cache(self) -> Cache:
        key_window = 2 * self.keys * (self.taps - 1)
        state, whole = self.values * (self.key_dim + self.taps - 1) + key_window, key_window * (self.key_heads == 1)
        return Cache(state=state - whole, whole_state=whole, row_numbers=self._projected.width - self.values)

    def weights(self) -> list[Weight]:
        biases = [*self._projections("bias"), self._output_bias] if self.biases else []
        convolutions = self._convolutions("weight") + (self._convolutions("bias") if self.convolution_bias else [])
        own = *self._projections("weight"), *biases, *convolutions, *self._head_vectors, self._output
        return weights_of(self.norm, self.output_norm, *own)

    def buffers(self) -> list[Buffer]:
        convolved = Buffer("convolved", self._projected.width - self.values, rows=2, in_gpu_kernel=True)
        return [self._normed, self._projected, convolved, self._read, self._mixed, self._picked]

    def gathered(self) -> list[Buffer]:
        return [self._mixed if self.delta_rule else self._read, residual(self.hidden)]

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        if (heads := self.key_heads if self.key_heads > 1 else self.heads) % attention_ranks:
            raise LaunchError(
                f"the {heads} groups of heads in the model's recurrent layers cannot be divided among"
                f" {attention_ranks} tensor-parallel ranks; use --dp-size"
            )

    def bind(self, stack: Stack) -> Bound:
        import torch

        from engine.device import buffers

        device, batch, ranks = stack.device, stack.batch, stack.ranks("attention")
        heads, key_heads, own = (
            self.heads // ranks,
            max(self.key_heads // ranks, 1),
            stack.own("attention", self.hidden),
        )
        keys, values = 2 * key_heads * self.key_dim, heads * self.value_dim
        width = keys + values + (1 + self.delta_rule) * heads

        def convolution(index: int, channels: int, whole: bool) -> buffers.Convolution:
            bias = stack.vector(self._convolutions("bias")[index]) if self.convolution_bias else None
            window = stack.state(f"{self.prefix}window {index}", channels * (self.taps - 1), whole)
            return buffers.Convolution(stack.vector(self._convolutions("weight")[index])[:, 0], bias, window)

        rates, step_bias, *skip = map(stack.vector, self._head_vectors)
        layer = buffers.Recurrence(
            heads=heads,
            key_heads=key_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            delta_rule=self.delta_rule,
            state=stack.state(self.prefix, values * self.key_dim),
            keys=convolution(0, keys, whole=self.key_heads == 1),
            values=convolution(1, values, whole=False),
            log_rates=rates,
            step_bias=step_bias,
            step_range=(self.least_step, self.most_step),
            skip=skip[0] if skip else None,
            positions=stack.per_row(1, torch.int32),
            drafts=stack.per_row(stack.drafts * width) if stack.drafts else None,
        )
        normed, projected, read, mixed, picked = (stack.buffer(each) for each in self.buffers() if each.rows == 1)
        projections, output = [*map(stack.linear, self._projections("weight"))], stack.linear(self._output)
        biases = [stack.vector(each) if self.biases else None for each in self._projections("bias")]
        edges = list(accumulate((stack.matrix(each).outputs for each in self._projections("weight")), initial=0))
        output_bias = stack.vector(self._output_bias)[own] if self.biases else None
        mix = self._mix(stack, mixed, read, projected[:, width : width + values])

        def store(x: Tensor) -> None:
            device.rms_norm(normed, x, stack.vector(self.norm), self.norm.eps, batch.token_count)
            for project, bias, (begin, end) in zip(projections, biases, pairwise(edges), strict=True):
                project(projected[:, begin:end], normed, batch.token_count, bias)
            device.recur(read[:, stack.own("attention", self.values)], projected[:, :width], layer, batch)

        def run(x: Tensor, count: Tensor, outputs_only: bool) -> None:
            mix()
            if outputs_only:
                device.gather(picked, mixed, batch.output_index, count)
            source = picked if outputs_only else mixed
            output(x[:, own], source, count, output_bias, add=True, scale=self.multiplier)
            stack.gather_columns("attention", x, count)

        return Bound(run, store)

    @abstractmethod
    def _mix(self, stack: Stack, out: Tensor, read: Tensor, gates: Tensor) -> Callable[[], None]:
        """Gates and normalises what this rank's heads have read. Every rank gets all of `out`."""

    def _piece(self, module: str, name: str, kind: str) -> tuple[str, tuple[int, ...]]:
        """Some rows of a stored tensor."""
        rows = {"query": self.keys, "key": self.keys, "value": self.values, "gate": self.values}.get(name, self.heads)
        columns = () if kind == "bias" else (1, self.taps) if module == "conv1d" else (self.hidden,)
        return f"{self.prefix}{module}.{name}.{kind}", (rows, *columns)

    def _stored(self, module: str, kind: str, *names: str, groups: int = 1) -> Fused:
        return stacked(tuple(self._piece(module, name, kind) for name in names), groups)

    def _keys_and_rest(self, module: str, kind: str, *rest: str) -> list[Weight]:
        axes: tuple[Axis | None, Axis] = "attention" if self.key_heads > 1 else None, "attention"
        pieces = (tuple(self._piece(module, name, kind) for name in names) for names in (_KEYS, rest))
        return [Weight(tensors, axis) for tensors, axis in zip(pieces, axes, strict=True)]

    def _projections(self, kind: str) -> list[Weight]:
        keys, rest = self._keys_and_rest("in_proj", kind, "value", "step", *["strength"] * self.delta_rule, "gate")
        return [replace(rest, tensors=keys.tensors + rest.tensors)] if keys.axis else [keys, rest]

    def _convolutions(self, kind: str) -> list[Weight]:
        return self._keys_and_rest("conv1d", kind, "value")

    @property
    def _head_vectors(self) -> list[Weight]:
        names = "A_log", "dt_bias", *([] if self.delta_rule else ["D"])
        return [weight(self.prefix + name, self.heads, axis="attention") for name in names]

    @property
    def _output(self) -> Weight:
        return weight(f"{self.prefix}out_proj.weight", self.hidden, self.values, axis="attention")

    @property
    def _output_bias(self) -> Weight:
        return weight(f"{self.prefix}out_proj.bias", self.hidden)

    @property
    def _normed(self) -> Buffer:
        return Buffer("normed", self.hidden, rounded=True)

    @property
    def _projected(self) -> Buffer:
        width = 2 * self.keys + 2 * self.values + (1 + self.delta_rule) * self.heads
        return Buffer("recurrent inputs", width, split=self.key_heads > 1)

    @property
    def _read(self) -> Buffer:
        return Buffer("read from state", self.values)

    @property
    def _mixed(self) -> Buffer:
        return Buffer("mixed", self.values, rounded=True)

    @property
    def _picked(self) -> Buffer:
        return Buffer("mixed outputs", self.values, rounded=True)


@dataclass(frozen=True)
class GatedDeltaNet(Recurrence):
    """Its output norm is of each head, and comes before the gate."""

    interleaved: bool = False  # checkpoints have two projections, in which the key heads take turns

    delta_rule = True

    def fused(self) -> dict[str, Fused]:
        apart = {"qkv": (*_KEYS, "value"), "z": ("gate",), "b": ("strength",), "a": ("step",)}
        together = {"qkvz": (*_KEYS, "value", "gate"), "ba": ("strength", "step")}
        stored, groups = (together, self.key_heads) if self.interleaved else (apart, 1)
        return {f"{self.prefix}conv1d.weight": self._stored("conv1d", "weight", *_KEYS, "value")} | {
            f"{self.prefix}in_proj_{name}.weight": self._stored("in_proj", "weight", *pieces, groups=groups)
            for name, pieces in stored.items()
        }

    def _mix(self, stack: Stack, out: Tensor, read: Tensor, gates: Tensor) -> Callable[[], None]:
        norm, own, count = self.output_norm, stack.own("attention", self.values), stack.batch.token_count

        def mix() -> None:
            stack.device.group_norm(out[:, own], read[:, own], stack.vector(norm), norm.size, norm.eps, count, gates)
            stack.gather_columns("attention", out, count)

        return mix


@dataclass(frozen=True)
class Mamba2(Recurrence):
    """Its output norm is of each group, which may span ranks, and comes after the gate."""

    delta_rule = False

    def fused(self) -> dict[str, Fused]:
        convolved = "value", "key", "query"
        modules = {"in_proj": ("gate", *convolved, "step"), "conv1d": convolved}
        has_bias = {"in_proj": self.biases, "conv1d": self.convolution_bias}
        return {
            f"{self.prefix}{module}.{kind}": self._stored(module, kind, *pieces)
            for module, pieces in modules.items()
            for kind in ("weight", "bias")[: 1 + has_bias[module]]
        }

    def _mix(self, stack: Stack, out: Tensor, read: Tensor, gates: Tensor) -> Callable[[], None]:
        norm, own, count = self.output_norm, read[:, stack.own("attention", self.values)], stack.batch.token_count

        def mix() -> None:
            stack.device.multiply(own, gates, own, count, SILU)
            stack.gather_columns("attention", read, count)
            stack.device.group_norm(out, read, stack.vector(norm), self.values // self.key_heads, norm.eps, count)

        return mix
