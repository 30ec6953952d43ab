"""What parts are bound to: one rank's weights, its share of the pages, and activations that the parts share."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from engine.activation import SILU, Activation
from engine.cache.workspace import Workspace
from engine.device.buffers import REAL
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank
from engine.layers.rope import rotation_table
from engine.lora.deltas import Deltas
from engine.parts.part import Axis, Bound, Buffer, Cache, Linear, Norm, Part, T, Weight
from engine.parts.rope import Rope
from engine.weights.loader import Loader, upload


class RankStack:
    """A `Stack`."""

    def __init__(self, space: Workspace, loader: Loader, rolls: bool = False, deltas: Deltas | None = None) -> None:
        """Only the target `rolls`, and has `deltas`. A drafter keeps all its KV in the KV pages."""
        self.device, self.batch, self.first, self.drafts = space.device, space.batch, 0, space.limits.drafts
        self._longest_window, self._cache = space.layout.window if rolls else 0, Cache()
        self._space, self._loader, self._sharding = space, loader, loader.sharding
        self._made: dict[Hashable, Any] = {}
        self._deltas = deltas

    def bind(self, part: Part) -> Bound:
        """Gives it the pool and the block table that its kind of cache needs."""
        self._cache = part.cache
        self.batch = self._space.window_batch if self._is_windowed else self._space.batch
        bound = part.bind(self)
        self._cache, self.batch = Cache(), self._space.batch
        return bound

    @property
    def _is_windowed(self) -> bool:
        return 0 < self._cache.window <= self._longest_window

    def matrix(self, weight: Weight) -> Matrix:
        return self._loader.matrices[weight]

    def linear(self, weight: Weight, matrix: Matrix | None = None) -> Linear:
        """`matrix` is another weight's that this one is tied to."""
        device, matrix = self.device, matrix or self.matrix(weight)

        def run(
            out: Tensor,
            x: Tensor,
            count: Tensor,
            bias: Tensor | None = None,
            add: bool = False,
            scale: float = 1.0,
            activation: Activation = SILU,
        ) -> None:
            delta = self._delta(weight, count)
            if delta and (matrix.gated or not activation.gated):
                device.linear(out, x, matrix, count, bias, add, scale, activation, delta)
                return
            device.linear(out, x, matrix, count, bias, add, scale, activation)
            if delta:
                device.add_low_rank(out, x, delta, count, scale)

        return run

    def linear_by_head(self, weight: Weight) -> Callable[[Tensor, Tensor, Tensor], None]:
        matrix = self.matrix(weight)

        def run(out: Tensor, x: Tensor, count: Tensor) -> None:
            self.device.linear_by_head(out, x, matrix, count)
            if delta := self._delta(weight, count, strides=(x.stride(1), out.stride(1))):
                self.device.add_low_rank(_across_heads(out), _across_heads(x), delta, count)

        return run

    def embed(self, weight: Weight) -> Callable[[Tensor], None]:
        table, batch = self.matrix(weight), self.batch

        def run(out: Tensor) -> None:
            self.device.embed(out, table, batch)
            if delta := self._delta(weight, batch.token_count):
                self.device.add_low_rank(out, batch.token_ids, delta, batch.token_count)

        return run

    def deltas(self, first: list[Weight], experts: int, count: Tensor) -> tuple[LowRank, LowRank] | None:
        gate_up, down = (self._delta(each, count, experts) for each in first)
        return (gate_up, down) if gate_up and down else None

    def _delta(
        self, weight: Weight, count: Tensor, experts: int = 1, strides: tuple[int, int] | None = None
    ) -> LowRank | None:
        return self._deltas.of(weight, count, experts, strides) if self._deltas and self._deltas.apply else None

    def vector(self, weight: Weight | Norm) -> Tensor:
        return self._loader.vectors[weight.weight if isinstance(weight, Norm) else weight]

    def ones(self, size: int) -> Tensor:
        return self.once(("ones", size), lambda: upload(self.device, torch.ones(size)))

    def buffer(self, buffer: Buffer) -> Tensor:
        ranks = self.ranks("mlp") if buffer.pooled and self._sharding.pools_tokens else 1
        rows = self._space.limits.pass_tokens * ranks * buffer.rows
        width = buffer.width // self.ranks("attention") if buffer.split else buffer.width
        dtype = self.device.input_dtype if buffer.rounded else REAL
        return self.once(buffer, lambda: self.device.zeros((rows, width), dtype))

    def pages(self, name: str, width: int) -> Tensor:
        memory, sharers = self._space.memory(self._is_windowed), self._cache.sharers(self.ranks("attention"))
        numbers = width * self._space.limits.page_size
        return self.once(("pages", name, self._is_windowed), lambda: memory.take(numbers, sharers))

    def state(self, name: str, width: int, whole: bool = False) -> Tensor:
        sharers = 1 if whole else self.ranks("attention")
        return self.once(("state", name), lambda: self._space.rolling.take(width, sharers))

    def per_row(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.device.zeros((self._space.limits.rows, width), dtype or REAL)

    def rotation(self, rope: Rope, head_dim: int) -> Tensor:
        positions = self._space.limits.row_length
        return self.once((rope, head_dim), lambda: upload(self.device, rotation_table(rope, head_dim, positions)))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def ranks(self, axis: Axis) -> int:
        return self._sharding.split(axis).ranks

    def own(self, axis: Axis, size: int) -> slice:
        return self._sharding.split(axis).own(size)

    def gather_columns(self, axis: Axis, x: Tensor, count: Tensor) -> None:
        if self._sharding.peers and self.ranks(axis) > 1:
            self.device.all_gather_columns(self._sharding.peers, x, self._sharding.split(axis).edges(x.shape[1]), count)

    def gather_rows(self, x: Tensor, edges: Tensor, per_token: int) -> None:
        if self._sharding.peers and self.ranks("mlp") > 1:
            self.device.all_gather_rows(self._sharding.peers, x, edges, per_token)

    def pooled(self, run: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
        if not (self._sharding.peers and self._sharding.pools_tokens):
            return run
        device, pool = self.device, self._space.token_pool
        everyones = self.buffer(Buffer("residual", self._loader.config.hidden_size, pooled=True))
        deltas = self._deltas
        total = deltas.pooled_count if deltas else pool.edges[-1:]

        def share(pooled: Tensor, own: Tensor, count: Tensor) -> None:
            device.scatter(pooled, own, pool.own_rows, count)
            self.gather_rows(pooled, pool.edges, 1)

        def run_pooled(x: Tensor, count: Tensor) -> None:
            share(everyones, x, count)
            if deltas and deltas.apply:  # in each layer, since only a rank itself knows when it keeps just its outputs
                share(deltas.slots_of(total), deltas.slots_of(count), count)
            run(everyones, total)
            device.gather(x, everyones, pool.own_rows, count)

        return run_pooled


def _across_heads(x: Tensor) -> Tensor:
    """[rows, heads, numbers] as a matrix, with whatever lies between the heads."""
    return x.as_strided((len(x), (x.shape[1] - 1) * x.stride(1) + x.shape[2]), (x.stride(0), 1))
