"""LoRA's products."""

import torch
from torch import Tensor

from engine.device.low_rank import LowRank, padded_factors


def add_low_rank(out: Tensor, x: Tensor, delta: LowRank, count: Tensor, scale: float = 1.0) -> None:
    for i in range(int(count)):
        add_to_row(out[i], x[i], delta, i, scale)


def add_to_row(out: Tensor, x: Tensor, delta: LowRank, row: int, scale: float = 1.0) -> None:
    if not (slot := int(delta.slots[row])):
        return
    for segment, (start, rank) in zip(delta.segments, delta.places[slot - 1].view(-1, 2).tolist(), strict=True):
        if not rank:
            continue
        _, inputs, outputs = padded_factors(rank, delta.inputs, segment.outputs)
        a, b = delta.factors[slot - 1, start:][: rank * (inputs + outputs)].split([rank * inputs, rank * outputs])
        a, b = a.view(rank, inputs)[:, : delta.inputs].float(), b.view(outputs, rank)[: segment.outputs].float()
        # The clones fix the alignment, which BLAS's sums depend on.
        hidden = torch.mv(a.clone(), x[segment.input :][: delta.inputs].clone()) if x.dim() else a[:, int(x)].clone()
        out[segment.output :][: segment.outputs] += torch.mv(b.clone(), hidden) * scale
