"""Fits a cost model's parts to measurements."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace

from baton.plan.cost import Curve, Network, Rolling, Size, Window

# Kernels take rows in blocks, so the time of a small step is a staircase. Up to here each count has its own price.
FEW_TOKENS = 8
_SHORTEST_SECONDS = 1e-5  # below this a time is noise, and must not outweigh the others
_NONE = Rolling()


def fit_linear(amounts: Sequence[Sequence[float]], seconds: Sequence[float]) -> list[float]:
    """The price of each column, none negative, by least squares on the relative error."""
    scale = np.maximum(seconds, _SHORTEST_SECONDS)
    table, wanted = np.array(amounts, float) / scale[:, None], np.array(seconds) / scale
    norms = np.linalg.norm(table, axis=0)
    free, prices = norms > 0, np.zeros(len(norms))
    while free.any():
        prices[free] = np.linalg.lstsq(table[:, free] / norms[free], wanted)[0]
        if prices[worst := prices.argmin()] >= 0:
            break
        free[worst], prices[worst] = False, 0.0
    return (prices / np.where(norms > 0, norms, 1)).tolist()


def fit_network(
    passes: Sequence[Sequence[Size]],
    seconds: Sequence[float],
    weight_bytes: int,
    kv_bytes: int,
    window: Window | None,
    rolling: Rolling = _NONE,
) -> Network:
    """Each of `seconds` is the time of some `passes` together. The prices are slopes, so the curves never fall."""
    tokens = {size.tokens for sizes in passes for size in sizes}
    token_knots = sorted({*_knots(max(tokens), 2), *(each for each in tokens if 0 < each <= FEW_TOKENS)})
    output_knots = _knots(max(size.outputs for sizes in passes for size in sizes), 4)

    def amounts(size: Size) -> list[float]:
        pieces = *_pieces(token_knots, size.tokens), *_pieces(output_knots, size.outputs)
        return [*pieces, size.positions, size.pairs, size.rows if rolling.state_bytes else 0]

    *slopes, per_position, per_pair, per_row = fit_linear(
        [np.sum([*map(amounts, each)], 0).tolist() for each in passes], seconds
    )
    by_tokens, by_outputs = _curve(token_knots, slopes), _curve(output_knots, slopes[len(token_knots) :])
    rolling = replace(rolling, per_row=per_row)
    return Network(weight_bytes, kv_bytes, by_tokens, by_outputs, per_position, per_pair, [], window, rolling)


def _knots(most: int, factor: int) -> list[int]:
    """The last line is never short, since it is the one that is drawn on."""
    powers = (factor**power for power in range(most.bit_length()))
    return [each for each in powers if 1.5 * each <= most] + [max(most, 1)]


def _pieces(knots: list[int], count: int) -> list[float]:
    return [min(max(count - low, 0), high - low) for low, high in pairwise([0, *knots])]


def _curve(knots: list[int], slopes: Sequence[float]) -> Curve:
    rises = (slope * width for slope, width in zip(slopes, _pieces(knots, knots[-1]), strict=False))
    return list(zip(knots, accumulate(rises), strict=True))
