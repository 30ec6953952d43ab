"""Rotary position tables."""

import math

import torch
from torch import Tensor

from engine.model.config import Rope

_BLOCK = 1024


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions or more, head_dim]: cosines, then sines. A row's bits don't depend on how many rows there are."""
    frequencies, scale = rope_frequencies(rope, head_dim)
    blocks = []
    for start in range(0, positions, _BLOCK):
        # Angles are rounded to float32, as they were when the model was trained.
        angles = torch.outer(torch.arange(start, start + _BLOCK).float(), frequencies).double()
        blocks.append((torch.cat([angles.cos(), angles.sin()], dim=1) * scale).float())
    return torch.cat(blocks)


def rope_frequencies(rope: Rope, head_dim: int) -> tuple[Tensor, float]:
    """Radians per position for each pair of dimensions, and the factor on queries and keys."""
    pairs = torch.arange(head_dim // 2).float()
    plain = 1.0 / rope.theta ** (2 * pairs / head_dim)
    stretched = plain / rope.factor
    if rope.kind == "llama3":
        turns = rope.original_positions * plain / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
        return torch.lerp(stretched, plain, kept.clamp(0, 1)), 1.0
    if rope.kind == "yarn":
        low, high = (
            head_dim * math.log(rope.original_positions / (2 * math.pi * turns)) / (2 * math.log(rope.theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        return torch.lerp(plain, stretched, ((pairs - low) / (high - low or 1e-3)).clamp(0, 1)), _yarn_scale(rope)
    return stretched, 1.0


def _yarn_scale(rope: Rope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
