"""What LoRA adds to a matrix's outputs: B (A x), where each row has the factors A and B of its own adapter."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

RANK_STEP, WIDTH_STEP = 16, 64


class Segment(NamedTuple):
    """A run of outputs with factors of its own, such as the keys of a fused projection."""

    input: int  # the first column that it reads
    output: int
    outputs: int


@dataclass(frozen=True)
class LowRank:
    """A row's result depends on its factors alone: not on their slot, on `most_rank`, or on other rows."""

    slots: Tensor  # float32 [rows, 1]: each row's, counted from 1. A row with 0 has no adapter, and keeps its bits.
    factors: Tensor  # [slots, numbers] in the device's dtype: results of `Device.lay_out_factors`, end to end
    # int32 [slots, experts * segments * 2]: where a segment's factors begin, and their padded rank or 0.
    # Only `run_experts` has more than one expert.
    places: Tensor
    segments: tuple[Segment, ...]
    inputs: int  # of each segment
    most_rank: int  # padded


def padded_factors(rank: int, inputs: int, outputs: int) -> tuple[int, int, int]:
    """Factors are filled up with zeros to these sizes, so that no load of them needs a mask."""
    return rank + -rank % RANK_STEP, inputs + -inputs % WIDTH_STEP, outputs + -outputs % WIDTH_STEP
