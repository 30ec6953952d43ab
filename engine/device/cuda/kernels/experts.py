"""A mixture of experts. All of a layer's experts run in one launch for each of their two matrices."""

from collections.abc import Mapping
from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from engine.activation import SILU, Activation
from engine.device.buffers import INT, SOFTMAX, Routing, Scoring
from engine.device.cuda.kernels import low_rank
from engine.device.cuda.kernels.activation import formula
from engine.device.cuda.kernels.linear import choose_tile, finished, packed, product, rounded
from engine.device.cuda.kernels.low_rank import with_delta
from engine.device.cuda.kernels.quantized import coding
from engine.device.cuda.kernels.rows import own_tile, row_tiles
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank

_ROUTED_ROWS = 16
_PAIRS = tl.constexpr(1024)


def route(
    on: Launcher, routing: Routing, logits: Tensor, normalise: bool, count: Tensor, scoring: Scoring = SOFTMAX
) -> None:
    rows, (experts, room), per_token = on.rows(logits, routing.weights), routing.tokens.shape, routing.weights.shape[1]
    picked = on.scratch.take("picked", rows, per_token, INT)
    operands = picked, routing.weights, *strided(logits), count, experts, scoring.bias, scoring.expert_scales
    rules = scoring.sigmoid, scoring.groups, scoring.kept_groups, per_token, normalise, scoring.scale
    on.launch(_pick, (tiles(rows, _ROUTED_ROWS), 1), *operands, *rules, _ROUTED_ROWS, power_of_two(experts))
    lists = routing.tokens, routing.slots, room, routing.counts, routing.offsets, routing.choices
    on.launch(_assign, (experts,), *lists, picked, count, per_token)


@triton.jit
def _highest(ranks, label, free, COUNT: tl.constexpr):
    """Which of the `free` lanes have the COUNT labels that rank highest. The lowest label wins a tie."""
    left = free
    for _ in range(COUNT):
        best = tl.max(tl.where(left, ranks, -float("inf")), 1, keep_dims=True)
        left &= label != tl.min(tl.where(left & (ranks == best), label, ranks.shape[1]), 1, keep_dims=True)
    return free & ~left


@triton.jit
def _in_best_groups(ranks, expert, experts, inside, GROUPS: tl.constexpr, KEPT: tl.constexpr):
    group, its_rank = expert // (experts // GROUPS), ranks
    for each in range(GROUPS):
        total = tl.sum(tl.where(_highest(ranks, expert, inside & (group == each), 2), ranks, 0.0), 1, keep_dims=True)
        its_rank = tl.where(group == each, tl.where(total == total, total, -float("inf")), its_rank)
    return _highest(its_rank, group, inside, KEPT)


@triton.jit
def _pick(
    picked, weights, logits, stride, count, experts, bias, scales, SIGMOID: tl.constexpr, GROUPS: tl.constexpr,
    KEPT: tl.constexpr, PER_TOKEN: tl.constexpr, NORMALISE: tl.constexpr, SCALE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each token's experts, rising, and their weights."""
    token, expert, live, inside = own_tile(count, experts, ROWS, COLUMNS)
    scores = tl.load(logits + token * stride + expert, inside, -float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    ranks = scores if bias is None else scores + tl.load(bias + expert, expert < experts, 0.0)
    ranks = tl.where(ranks == ranks, ranks, -float("inf"))
    if KEPT < GROUPS:
        ranks = tl.where(_in_best_groups(ranks, expert, experts, inside, GROUPS, KEPT), ranks, -float("inf"))
    chosen = _highest(ranks, expert, inside, PER_TOKEN)
    shares = scores if SIGMOID else tl.exp(scores - tl.max(ranks, 1, keep_dims=True))
    if NORMALISE or not SIGMOID:
        shares /= tl.sum(tl.where(chosen, shares, 0.0) if NORMALISE else shares, 1, keep_dims=True) + 1e-20
    shares *= SCALE
    if scales is not None:
        shares *= tl.load(scales + expert, expert < experts)
    pair = token * PER_TOKEN + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(picked + pair, expert, chosen & live)
    tl.store(weights + pair, shares, chosen & live)


@triton.jit
def _assign(tokens, slots, room, counts, offsets, choices, picked, count, PER_TOKEN: tl.constexpr):
    """One expert's slots, which follow those of all lower experts."""
    expert, pairs = tl.program_id(0), tl.load(count) * PER_TOKEN
    first, taken = 0, 0
    for start in range(0, pairs, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        first += tl.sum((tl.load(picked + pair, pair < pairs, expert) < expert).to(tl.int32))
    for start in range(0, pairs, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        ours = tl.load(picked + pair, pair < pairs, -1) == expert
        place = taken + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(tokens + expert * room + place, pair // PER_TOKEN, ours)
        tl.store(slots + expert * room + place, first + place, ours)
        tl.store(choices + pair, first + place, ours)
        taken += tl.sum(ours.to(tl.int32))
    tl.store(counts + expert, taken)
    tl.store(offsets + expert + 1, first + taken)
    tl.store(offsets, 0, expert == 0)


def run_experts(
    on: Launcher,
    out: Tensor,
    x: Tensor,
    experts: Mapping[int, tuple[Matrix, Matrix]],
    routing: Routing,
    spare: tuple[Tensor, Tensor],
    count: Tensor,
    activation: Activation = SILU,
    biases: tuple[Tensor, Tensor] | None = None,
    deltas: tuple[LowRank, LowRank] | None = None,
) -> None:
    rows, gate_ups, downs = on.rows(x), *zip(*experts.values(), strict=True)
    slots, room = rows * routing.weights.shape[1], routing.tokens.shape[1]
    inner = on.scratch.take("expert inner", slots, downs[0].inputs, downs[0].data.dtype)
    expected = min(rows, tiles(2 * slots, len(routing.counts)))  # the tile suits twice an even share of the tokens
    busy, numbers = min(len(experts), slots), on.scratch.table(*experts)
    passes = (inner, rounded(on, x, gate_ups[0], rows, count), routing.tokens, gate_ups), (out, inner, None, downs)
    keyed = low_rank.by_expert(on, routing, list(experts), deltas[0].slots, slots) if deltas else None
    before = low_rank.aside(on, x, deltas[0], keyed) if deltas and keyed else (None, None)
    for (target, source, index, matrices), bias in zip(passes, biases or (None, None), strict=True):
        first = matrices[0]
        distances = ((each.data.data_ptr() - first.data.data_ptr()) // first.data.itemsize for each in matrices)
        tile = choose_tile(on, expected, first, busy, adapted=bool(deltas) and target is inner)
        # Each busy expert has one tile of rows at most that is not full.
        grid = (
            tiles(first.outputs, tile.columns),
            min(busy + (slots - busy) // tile.rows, busy * tiles(rows, tile.rows)),
        )
        operands = *strided(target), *strided(source), *packed(first), on.scratch.table(*distances), index, room
        owners = numbers, len(experts), routing.offsets, power_of_two(len(experts))
        gate, added = (formula(activation), before) if target is inner else (None, (None, None))
        on.launch(_experts, grid, *operands, bias, *added, *owners, gate, first.gated, coding(first), **tile.options())
    if deltas and keyed:
        low_rank.multiply(on, out, inner, deltas[1], replace(keyed, sources=None))


@triton.jit
def _experts(
    out, out_stride, x, x_stride, weights, up_offset, stride, outputs, inputs, distances, index, room,
    bias, deltas, keys, numbers, experts, offsets, EXPERTS: tl.constexpr, GATE: tl.constexpr,
    GATED: tl.constexpr, CODING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Programs take the experts' tiles of rows in order. `distances` lead from `weights` to each one's matrix."""
    lane = tl.arange(0, EXPERTS)
    number = tl.load(numbers + lane, lane < experts, 0)
    sizes = tl.load(offsets + number + 1, lane < experts, 0) - tl.load(offsets + number, lane < experts, 0)
    their_tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(their_tiles, 0) <= tl.program_id(1)
    place = tl.sum(earlier.to(tl.int32))
    if place >= experts:
        return
    expert, start = tl.load(numbers + place), (tl.program_id(1) - tl.sum(tl.where(earlier, their_tiles, 0))) * ROWS
    at = start + tl.arange(0, ROWS)
    slot = tl.load(offsets + expert) + at
    row, live = slot, slot < tl.load(offsets + expert + 1)
    if index is not None:
        row = tl.load(index + expert * room + at, live, 0)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    own, x_rows = weights + tl.multiple_of(tl.load(distances + place), 16), x + row.to(tl.int64) * x_stride
    y, up = product(x_rows, live, own, own + column * stride, up_offset, 0, inputs, 0, GATED, CODING, DEPTH)
    y, up = with_delta(y, up, deltas, keys, slot, live, column, outputs, GATED)
    y = finished(y, up, None if bias is None else bias + place * (1 + GATED) * outputs, column, outputs, GATE)
    inside = live[None, :] & (column < outputs)[:, None]
    tl.store(out + slot.to(tl.int64)[None, :] * out_stride + column[:, None], y, inside)


def combine(on: Launcher, x: Tensor, expert_outputs: Tensor, routing: Routing, count: Tensor, add: bool = True) -> None:
    grid, shape = row_tiles(on.rows(x, routing.weights), x.shape[1])
    operands = *strided(x), *strided(expert_outputs), routing.choices, routing.weights
    on.launch(_combine, grid, *operands, count, x.shape[1], routing.weights.shape[1], add, **shape)


@triton.jit
def _combine(
    x, x_stride, results, result_stride, choices, weights, count, width,
    PER_TOKEN: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live, inside = own_tile(count, width, ROWS, COLUMNS)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in tl.static_range(PER_TOKEN):
        slot = tl.load(choices + token * PER_TOKEN + choice, live, 0).to(tl.int64)
        weight = tl.load(weights + token * PER_TOKEN + choice, live)
        total += weight * tl.load(results + slot * result_stride + column, inside)
    target = x + token * x_stride + column
    tl.store(target, tl.load(target, inside) + total if ADD else total, inside)
