"""Sparse attention's indexer: a cheap score for every position, of which a token attends to the highest.

Every rank has all of it. The model scales all of a token's scores alike, which changes no choice, so that is left out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from engine.parts.part import Buffer, Cache, Piece, Scan, Stack, Weight, weight

if TYPE_CHECKING:
    from torch import Tensor

    from engine.device.buffers import Latents

_EPS = 1e-6  # of the keys' norm; no config states it


class BoundIndexer(NamedTuple):
    store: Callable[[], None]
    select: Callable[[], None]


@dataclass(frozen=True)
class Indexer(Piece):
    prefix: str
    hidden: int
    query_inputs: int
    heads: int
    head_dim: int
    top_k: int
    interleaved: bool = False  # RoPE pairs neighbours
    shared: bool = False  # it has no tensors, and keeps what the last one that has any selected

    def added_to(self, cache: Cache) -> Cache:
        width = 0 if self.shared else self.head_dim
        scan = Scan(self.top_k, width, self.heads * width)
        read, products = cache.read + scan.read, cache.products + scan.products
        return cache._replace(stored=cache.stored + width, read=read, products=products, scan=scan)

    def weights(self) -> list[Weight]:
        shapes = {
            "wq_b.weight": (self.heads * self.head_dim, self.query_inputs),
            "wk.weight": (self.head_dim, self.hidden),
            "weights_proj.weight": (self.heads, self.hidden),
            "k_norm.weight": (self.head_dim,),
            "k_norm.bias": (self.head_dim,),
        }
        return [] if self.shared else [weight(self.prefix + name, *shape) for name, shape in shapes.items()]

    def buffers(self) -> list[Buffer]:
        queries = Buffer("index queries", self.heads * self.head_dim, rounded=True)
        own = queries, Buffer("index key", self.head_dim), Buffer("index weights", self.heads)
        return [Buffer("selection", self.top_k), *own]

    def selection(self, stack: Stack) -> Tensor:
        from engine.device.buffers import INT

        return stack.buffer(self.buffers()[0]).view(INT)

    def bind(self, stack: Stack, layer: Latents, rotation: Tensor, x: Tensor, latent: Tensor) -> BoundIndexer | None:
        """`x` is what the attention reads, and `latent` what its queries are made from."""
        if self.shared:
            return None
        device, batch, tokens = stack.device, stack.batch, stack.batch.token_count
        to_queries, to_key, to_weights = map(stack.linear, self.weights()[:3])
        norm_weight, norm_bias = map(stack.vector, self.weights()[3:])
        flat, key, weights = map(stack.buffer, self.buffers()[1:])
        queries, keys = flat.unflatten(1, (self.heads, -1)), stack.pages(self.prefix, self.head_dim)

        def rotate(heads: Tensor) -> None:
            turned = heads[:, :, : rotation.shape[1]]
            device.rotate(turned, turned, rotation, batch, self.interleaved)

        def store() -> None:
            to_key(key, x, tokens)
            device.layer_norm(key, norm_weight, norm_bias, _EPS, tokens)
            rotate(key[:, None])
            device.store_hidden(keys, key, batch)

        def select() -> None:
            to_queries(flat, latent, tokens)
            rotate(queries)
            to_weights(weights, x, tokens)
            device.select_positions(queries, weights, keys, layer, batch)

        return BoundIndexer(store, select)
