"""Causal attention over KV pages. Ranks divide the heads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.activation import SIGMOID
from engine.errors import LaunchError
from engine.parts.naming import Fused, stacked
from engine.parts.part import Bound, Buffer, Cache, Norm, Part, Stack, Weight, residual, weight, weights_of
from engine.parts.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Attention(Part):
    prefix: str
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    norm: Norm | None  # of its input
    post_norm: Norm | None = None  # of its output
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    q_norm: Norm | None = None  # of each head or, if it is as wide as they are, of all together
    k_norm: Norm | None = None
    v_norm: bool = False  # of each head, without weights
    qkv_bias: bool = False
    output_bias: bool = False
    scale: float | None = None  # on q.k, if not 1 / sqrt(head_dim)
    soft_cap: float = 0.0  # on the scores
    sinks: bool = False
    multiplier: float = 1.0  # on its output
    values_are_keys: bool = False  # one projection gives both
    kv_from: str = ""  # the prefix of an earlier layer's attention, whose keys and values it reads
    inputs: int = 0  # the width that it reads, if not `hidden`
    fuses_qkv: bool = False  # checkpoints have one tensor for the three projections
    output_gate: bool = False  # the sigmoid of one more projection; checkpoints have it after each head's query

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def cache(self) -> Cache:
        table = (self.rope, self.head_dim) if self.rope else None
        return Cache(0 if self.kv_from else 2 * self.keys, 2 * self.keys, 2 * self.queries, self.window, table)

    def weights(self) -> list[Weight]:
        norms = self.norm, self.post_norm, self.q_norm, self.k_norm
        return weights_of(*norms, self._qkv, self._qkv_bias, self._sinks, self._output, self._output_bias)

    def fused(self) -> dict[str, Fused]:
        if self.output_gate:
            pairs = {"weight": self._qkv, "bias": self._qkv_bias}.items()
            stored = {kind: (each.tensors[0], each.tensors[-1]) for kind, each in pairs if each}
            return {f"{self.prefix}q_proj.{kind}": stacked(pair, self.heads) for kind, pair in stored.items()}
        return {f"{self.prefix}qkv_proj.weight": stacked(self._qkv.tensors)} if self.fuses_qkv else {}

    def buffers(self) -> list[Buffer]:
        return [self._normed, self._projected, *([self._gates] if self.output_gate else []), *self.gathered()]

    def gathered(self) -> list[Buffer]:
        return [*(Buffer("heads", norm.size) for norm in self._wide_norms), self._mixed, self._result]

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        if self.kv_heads % attention_ranks:
            raise LaunchError(
                f"the model's {self.kv_heads} KV heads cannot be divided among {attention_ranks}"
                " tensor-parallel ranks; use --dp-size"
            )

    def bind(self, stack: Stack) -> Bound:
        from engine.device import buffers

        device, batch, ranks = stack.device, stack.batch, stack.ranks("attention")
        own_heads, own = stack.own("attention", self.queries), stack.own("attention", self.hidden)
        q_norm, k_norm = (None, None) if self._wide_norms else (self.q_norm, self.k_norm)
        layer = buffers.Attention(
            heads=self.heads // ranks,
            kv_heads=self.kv_heads // ranks,
            head_dim=self.head_dim,
            rotation=stack.rotation(self.rope, self.head_dim) if self.rope else None,
            kv=stack.pages(self.kv_from or self.prefix, 2 * self.keys // ranks),
            window=self.window,
            first=stack.first,
            q_norm=stack.vector(q_norm) if q_norm else None,
            k_norm=stack.vector(k_norm) if k_norm else None,
            v_norm=stack.ones(self.head_dim) if self.v_norm else None,
            eps=q_norm.eps if q_norm else 0.0,
            scale=self.scale,
            soft_cap=self.soft_cap,
            sinks=stack.vector(self._sinks) if self._sinks else None,
            stores=not self.kv_from,
        )
        normed, projected, mixed, result = map(stack.buffer, (self._normed, self._projected, self._mixed, self._result))
        qkv, gates = projected[:, : layer.qkv_width], projected[:, layer.qkv_width :]
        picked_gates = stack.buffer(self._gates) if self.output_gate else gates
        projection, output = stack.linear(self._qkv), stack.linear(self._output)
        qkv_bias = stack.vector(self._qkv_bias) if self._qkv_bias else None
        output_bias = stack.vector(self._output_bias)[own] if self._output_bias else None
        wide_norms = [
            _across_heads(stack, norm, qkv[:, start // ranks : (start + norm.size) // ranks])
            for norm, start in zip(self._wide_norms, (0, self.queries), strict=False)
        ]

        def store(x: Tensor) -> None:
            if self.norm:
                device.rms_norm(normed, x, stack.vector(self.norm), self.norm.eps, batch.token_count)
            projection(projected, normed if self.norm else x, batch.token_count, qkv_bias)
            for normalise in wide_norms:
                normalise()
            device.rotate_and_store(qkv, layer, batch)

        def run(x: Tensor, count: Tensor, outputs_only: bool) -> None:
            device.attend(mixed[:, own_heads], qkv, layer, batch, outputs_only)
            if self.output_gate:
                if outputs_only:
                    device.gather(picked_gates, gates, batch.output_index, count)
                heads = mixed[:, own_heads]
                device.multiply(heads, picked_gates if outputs_only else gates, heads, count, SIGMOID)
            stack.gather_columns("attention", mixed, count)
            out = result if self.post_norm else x
            output(out[:, own], mixed, count, output_bias, add=out is x, scale=self.multiplier)
            stack.gather_columns("attention", out, count)
            if self.post_norm:
                device.rms_norm(x, out, stack.vector(self.post_norm), self.post_norm.eps, count, add=True)

        return Bound(run, store)

    @property
    def _projections(self) -> list[tuple[str, int]]:
        names = "q" if self.kv_from else "qkk" if self.values_are_keys else "qkv"
        own = [(f"{self.prefix}{name}_proj", self.queries if name == "q" else self.keys) for name in names]
        query, gate = ((f"{self.prefix}q_proj.{name}", self.queries) for name in ("query", "gate"))
        return [query, *own[1:], gate] if self.output_gate else own

    @property
    def _qkv(self) -> Weight:
        inputs = self.inputs or self.hidden
        return Weight(tuple((f"{name}.weight", (rows, inputs)) for name, rows in self._projections), "attention")

    @property
    def _qkv_bias(self) -> Weight | None:
        tensors = tuple((f"{name}.bias", (rows,)) for name, rows in self._projections)
        return Weight(tensors, "attention") if self.qkv_bias else None

    @property
    def _sinks(self) -> Weight | None:
        return weight(f"{self.prefix}sinks", self.heads, axis="attention") if self.sinks else None

    @property
    def _output(self) -> Weight:
        return weight(f"{self.prefix}o_proj.weight", self.hidden, self.queries, axis="attention")

    @property
    def _output_bias(self) -> Weight | None:
        return weight(f"{self.prefix}o_proj.bias", self.hidden) if self.output_bias else None

    @property
    def _wide_norms(self) -> list[Norm]:
        is_wide = self.q_norm and self.q_norm.size > self.head_dim
        return [norm for norm in (self.q_norm, self.k_norm) if norm and is_wide]

    @property
    def _normed(self) -> Buffer:
        return Buffer("normed", self.hidden, rounded=True)

    @property
    def _projected(self) -> Buffer:
        return Buffer("qkv", sum(rows for _, rows in self._projections), split=True)

    @property
    def _gates(self) -> Buffer:
        return Buffer("gates of outputs", self.queries, split=True)

    @property
    def _mixed(self) -> Buffer:
        return Buffer("mixed", self.queries, rounded=True)

    @property
    def _result(self) -> Buffer:
        return Buffer("branch", self.hidden) if self.post_norm else residual(self.hidden)


def _across_heads(stack: Stack, norm: Norm, x: Tensor) -> Callable[[], None]:
    """Normalises `x`, this rank's heads, among all. Every rank takes the whole sum, so its order is that of one."""
    device, count, weights = stack.device, stack.batch.token_count, stack.vector(norm)
    if stack.ranks("attention") == 1:
        return lambda: device.rms_norm(x, x, weights, norm.eps, count)
    whole = stack.buffer(Buffer("heads", norm.size))
    own = whole[:, stack.own("attention", norm.size)]

    def normalise() -> None:
        device.gather(own, x, None, count)
        stack.gather_columns("attention", whole, count)
        device.rms_norm(whole, whole, weights, norm.eps, count)
        device.gather(x, own, None, count)

    return normalise
