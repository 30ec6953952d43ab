"""Rotary position tables, with the same bits on every host.

Frequencies and angles are rounded to float32 at each step, as they were when the model was trained.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.layers.portable_math import cos_sin, log, power
from engine.parts.rope import Rope

Floats = NDArray[np.float32]

_BLOCK = 128  # positions at a time, so that the intermediate values stay in the cache


def rotation_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, rotated width]: cosines, then sines. A row's bits don't depend on how many rows there are."""
    frequencies, scale = rope_frequencies(rope, head_dim)
    table = np.empty((positions, 2, len(frequencies)), np.float32)
    for start in range(0, positions, _BLOCK):
        rows = table[start : start + _BLOCK]
        angles = np.arange(start, start + len(rows)).astype(np.float32)[:, None] * frequencies
        rows[:, 0], rows[:, 1] = (each * scale for each in cos_sin(angles.astype(np.float64)))
    return torch.from_numpy(table).flatten(1)


def rope_frequencies(rope: Rope, head_dim: int) -> tuple[Floats, float]:
    """Radians per position for each pair of dimensions, and the factor on queries and keys."""
    head_dim = rope.width(head_dim)
    pairs, theta = np.arange(head_dim // 2, dtype=np.float32), float(np.float32(rope.theta))
    periods = np.array([power(theta, exponent) for exponent in (2 * pairs / head_dim).tolist()], np.float32)
    plain = np.float32(1) / periods
    if rope.kind == "llama3":
        turns = 1 / (1 / plain * (2 * math.pi)) * rope.original_positions
        kept = ((turns - rope.low_freq_factor) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)).clip(0, 1)
        return (1 - kept) * plain / rope.factor + kept * plain, 1.0
    if rope.kind == "yarn":
        low, high = (
            head_dim * log(rope.original_positions / (2 * math.pi * turns)) / (2 * log(rope.theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        kept = (1 - ((pairs - low) / (high - low or 1e-3)).clip(0, 1)) * rope.extrapolation_factor
        blend = 1 / (rope.factor * periods) * (1 - kept) + plain * kept
        return blend.astype(np.float32), _yarn_scale(rope) * rope.attn_factor
    if rope.kind == "longrope":
        scale = math.sqrt(1 + log(rope.factor) / log(max(rope.original_positions, 2))) if rope.factor > 1 else 1.0
        stretched = np.array(rope.pair_factors, np.float32) * periods
        return np.float32(1) / stretched, scale if rope.attention_factor is None else rope.attention_factor
    if rope.kind == "proportional":
        plain[int(rope.partial_rotary_factor * head_dim // 2) :] = 0
    return plain / np.float32(rope.factor), 1.0


def _yarn_scale(rope: Rope) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
