"""Muon (Jordan et al., 2024): momentum whose singular values are levelled before it is applied.

torch's own always works in bfloat16, which is many times slower than float32 on a processor that lacks it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


class Muon:
    def __init__(self, matrices: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._matrices, self._dtype = matrices, dtype
        self.momenta = [torch.zeros_like(each) for each in matrices]

    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            direction = matrix.grad.lerp(momentum, _MOMENTUM)
            direction = (direction / (direction.norm() + 1e-12)).to(self._dtype)
            outputs, inputs = matrix.shape
            update = _levelled(direction.T).T if outputs > inputs else _levelled(direction)
            matrix.data.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=rate * max(1, outputs / inputs) ** 0.5)


def _levelled(wide: Tensor) -> Tensor:
    """Newton-Schulz iteration, which takes singular values of at most 1 to about 1."""
    first, third, fifth = _QUINTIC
    wide = wide.contiguous()
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        factor = fifth * (gram @ gram) + third * gram
        factor.diagonal().add_(first)
        wide = factor @ wide
    return wide
