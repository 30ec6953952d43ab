"""What the target's matrices add for each row's adapter. Only the forward pass of a step with adapters has any."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

from torch import Tensor

from engine.device.buffers import REAL
from engine.device.low_rank import LowRank, Segment, padded_factors
from engine.lora.slots import Slots
from engine.parts.part import Weight


class Deltas:
    """A kernel's `count` tells what its rows are: the batch's tokens or its outputs, of this rank or of all."""

    def __init__(self, slots: Slots) -> None:
        self.slots, self._space = slots, slots.space
        self.apply = False  # to the kernels that are being issued
        self.pooled_count = self._space.token_pool.edges[-1:]

    @cached_property
    def _slots_by_count(self) -> dict[Tensor, Tensor]:
        limits, batch, zeros = self._space.limits, self._space.batch, self._space.device.zeros
        ranks = {batch.token_count: 1, batch.output_count: 1, self.pooled_count: limits.pooled_ranks}
        return {count: zeros((each * limits.pass_tokens, 1), REAL) for count, each in ranks.items()}

    def slots_of(self, count: Tensor) -> Tensor:
        return self._slots_by_count[count]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around the kernels of a forward pass."""
        device, batch, slots = self._space.device, self._space.batch, self._slots_by_count
        device.gather(slots[batch.token_count], self.slots.memory.of_rows, batch.token_rows, batch.token_count)
        device.gather(slots[batch.output_count], slots[batch.token_count], batch.output_index, batch.output_count)
        self.apply = True
        try:
            yield
        finally:
            self.apply = False

    def of(self, weight: Weight, count: Tensor, experts: int = 1, strides: tuple[int, int] | None = None) -> LowRank:
        """`weight` is the first of so many `experts`. `strides` lie between its heads' inputs and their outputs."""
        span, memory = self.slots.sites.of[weight], self.slots.memory
        sites = self.slots.sites.all[span]
        firsts = [(0, output) for output in accumulate((site.outputs for site in sites[:-1]), initial=0)]
        if strides:
            firsts = [(head * strides[0], head * strides[1]) for head in range(len(sites))]
        return LowRank(
            slots=self.slots_of(count),
            factors=memory.factors,
            places=memory.places[:, 2 * span.start : 2 * (span.start + experts * len(sites))],
            segments=tuple(Segment(*first, site.outputs) for first, site in zip(firsts, sites, strict=True)),
            inputs=sites[0].inputs,
            most_rank=padded_factors(self._space.limits.adapter_rank, 0, 0)[0],
        )
