"""Multi-head latent attention. Ranks divide the heads, and each has the whole cache.

A position's keys and values are all projections of one short vector, and only that is cached, beside a rotated key that
the heads share. Prefill and decode both apply those projections to the queries and the results instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.errors import LaunchError
from engine.parts.attention import Attention
from engine.parts.indexer import Indexer
from engine.parts.part import Bound, Buffer, Cache, HeadRows, Norm, Part, Stack, Weight, residual, weight, weights_of
from engine.parts.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LatentAttention(Part):
    prefix: str
    hidden: int
    heads: int
    plain_dim: int  # the numbers of a query or key that are not rotated
    rope_dim: int
    value_dim: int
    rope: Rope
    norm: Norm  # of its input
    kv_norm: Norm  # of the latent
    q_norm: Norm | None = None  # of a latent for the queries, if they have one
    interleaved: bool = False  # RoPE pairs neighbours
    sharpening: float = 1.0  # on q.k, beside 1 / sqrt(their width)
    biased: bool = False  # the latents and the output are
    indexer: Indexer | None = None

    @property
    def key_width(self) -> int:
        return self.kv_norm.size + self.rope_dim

    @property
    def ordinary(self) -> Attention:
        """With heads as wide as its values, and together as wide as the model."""
        width = self.value_dim + self.value_dim % 2
        heads = max(self.hidden // width, 1)
        return Attention(self.prefix, self.hidden, heads, heads, width, self.rope, self.norm)

    @property
    def cache(self) -> Cache:
        products, table = self.heads * (self.key_width + self.kv_norm.size), (self.rope, self.rope_dim)
        cache = Cache(stored=self.key_width, read=self.key_width, products=products, table=table, replicated=True)
        return self.indexer.added_to(cache) if self.indexer else cache

    def weights(self) -> list[Weight]:
        matrices = self._down, self._query, *self._ups, self._output
        indexers = self.indexer.weights() if self.indexer else []
        return indexers + weights_of(self.norm, self.kv_norm, self.q_norm, *self._biases, *matrices)

    def buffers(self) -> list[Buffer]:
        indexers = self.indexer.buffers() if self.indexer else []
        return [self._normed, self._query_input, self._latents, *self._by_head, *self.gathered(), *indexers]

    def gathered(self) -> list[Buffer]:
        return [self._mixed, residual(self.hidden)]

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:
        if self.heads % attention_ranks:
            raise LaunchError(
                f"the model's {self.heads} heads cannot be divided among {attention_ranks} tensor-parallel ranks;"
                " use --dp-size"
            )

    def bind(self, stack: Stack) -> Bound:
        from engine.device.buffers import Latents

        device, batch, tokens = stack.device, stack.batch, stack.batch.token_count
        heads, own = self.heads // stack.ranks("attention"), stack.own("attention", self.hidden)
        scale = self.sharpening / math.sqrt(self.plain_dim + self.rope_dim)
        selection = self.indexer.selection(stack) if self.indexer else None
        layer = Latents(stack.pages(self.prefix, self.key_width), scale, stack.first, selection)
        rotation, rank = stack.rotation(self.rope, self.rope_dim), self.kv_norm.size
        down, query, output = map(stack.linear, (self._down, self._query, self._output))
        key_up, value_up = map(stack.linear_by_head, self._ups)
        down_bias, output_bias = (stack.vector(each) if each else None for each in self._biases)
        output_bias = None if output_bias is None else output_bias[own]
        normed, query_input, latents = map(stack.buffer, (self._normed, self._query_input, self._latents))
        queries, absorbed, attended = (stack.buffer(each).unflatten(1, (heads, -1)) for each in self._by_head)
        mixed, key = stack.buffer(self._mixed), latents[:, -self.key_width :]
        values = mixed[:, stack.own("attention", self._mixed.width)].unflatten(1, (heads, -1))
        index = self.indexer.bind(stack, layer, rotation, normed, query_input) if self.indexer else None

        def store(x: Tensor) -> None:
            device.rms_norm(normed, x, stack.vector(self.norm), self.norm.eps, tokens)
            down(latents, normed, tokens, down_bias)
            device.rms_norm(key[:, :rank], key[:, :rank], stack.vector(self.kv_norm), self.kv_norm.eps, tokens)
            device.rotate(key[:, None, rank:], key[:, None, rank:], rotation, batch, self.interleaved)
            device.store_hidden(layer.kv, key, batch)
            if index:
                index.store()

        def run(x: Tensor, count: Tensor, outputs_only: bool) -> None:
            if norm := self.q_norm:
                device.rms_norm(query_input, latents[:, : norm.size], stack.vector(norm), norm.eps, tokens)
            if index:
                index.select()
            query(queries.flatten(1), query_input, tokens)
            key_up(absorbed[:, :, :rank], queries[:, :, : self.plain_dim], tokens)
            device.rotate(absorbed[:, :, rank:], queries[:, :, self.plain_dim :], rotation, batch, self.interleaved)
            device.attend_latent(attended, absorbed, layer, batch, outputs_only)
            value_up(values, attended, count)
            stack.gather_columns("attention", mixed, count)
            output(x[:, own], mixed, count, output_bias, add=True)
            stack.gather_columns("attention", x, count)

        return Bound(run, store)

    @property
    def _latent_projections(self) -> list[tuple[str, int]]:
        queries = [(f"{self.prefix}q_a_proj", self.q_norm.size)] if self.q_norm else []
        return [*queries, (f"{self.prefix}kv_a_proj_with_mqa", self.key_width)]

    @property
    def _down(self) -> Weight:
        return Weight(tuple((f"{name}.weight", (rows, self.hidden)) for name, rows in self._latent_projections))

    @property
    def _biases(self) -> tuple[Weight | None, Weight | None]:
        down = Weight(tuple((f"{name}.bias", (rows,)) for name, rows in self._latent_projections))
        return (down, weight(f"{self.prefix}o_proj.bias", self.hidden)) if self.biased else (None, None)

    @property
    def _query(self) -> Weight:
        name, rows = "q_b_proj" if self.q_norm else "q_proj", self.heads * (self.plain_dim + self.rope_dim)
        return weight(f"{self.prefix}{name}.weight", rows, self._query_input.width, axis="attention")

    @property
    def _ups(self) -> list[Weight]:
        """From a query to the latent's space, and from there to a value."""
        plain, rows = self.plain_dim, self.plain_dim + self.value_dim
        both = weight(f"{self.prefix}kv_b_proj.weight", self.heads * rows, self.kv_norm.size, axis="attention")
        return [replace(both, by_head=each) for each in (HeadRows(rows, 0, plain, True), HeadRows(rows, plain, rows))]

    @property
    def _output(self) -> Weight:
        return weight(f"{self.prefix}o_proj.weight", self.hidden, self._mixed.width, axis="attention")

    @property
    def _normed(self) -> Buffer:
        return Buffer("normed", self.hidden, rounded=True)

    @property
    def _query_input(self) -> Buffer:
        return Buffer("query latent", self.q_norm.size, rounded=True) if self.q_norm else self._normed

    @property
    def _latents(self) -> Buffer:
        return Buffer("latents", sum(rows for _, rows in self._latent_projections))

    @property
    def _by_head(self) -> list[Buffer]:
        widths = {"queries": self.plain_dim + self.rope_dim, "absorbed": self.key_width, "attended": self.kv_norm.size}
        return [Buffer(name, self.heads * width, rounded=True, split=True) for name, width in widths.items()]

    @property
    def _mixed(self) -> Buffer:
        return Buffer("mixed", self.heads * self.value_dim, rounded=True)
