"""What int8 makes of weights and activations: whole multiples, up to 127, of one scale for each group in a row."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.device.interface import QUANTIZATION_GROUP


def quantized_weights(weights: Tensor) -> Tensor:
    def rounded(groups: Tensor, largest: Tensor) -> Tensor:
        scales = ((largest / 127).view(torch.int32) + 0xFFFF & -0x10000).view(torch.float32)  # up to the next bf16
        return (groups * _factor_to(1, scales)).round() * scales

    return _by_group(weights, rounded)


def quantized_activations(x: Tensor) -> Tensor:
    def rounded(groups: Tensor, largest: Tensor) -> Tensor:
        # With the sums of pairs in range too, a CPU can add two products in 16 bits.
        largest = torch.maximum(largest, (groups[..., ::2] + groups[..., 1::2]).abs().amax(-1, keepdim=True))
        return (groups * _factor_to(127, largest)).round() * (largest * (1 / 127))

    return _by_group(x, rounded)


def _by_group(values: Tensor, rounded: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    width = values.shape[-1]
    groups = torch.nn.functional.pad(values, (0, -width % QUANTIZATION_GROUP)).unflatten(-1, (-1, QUANTIZATION_GROUP))
    return rounded(groups, groups.abs().amax(-1, keepdim=True)).flatten(-2)[..., :width].contiguous()


def _factor_to(most: float, largest: Tensor) -> Tensor:
    """Numbers too small to invert become 0."""
    return torch.where(largest > 1e-30, torch.full_like(largest, most) / largest, 0)
