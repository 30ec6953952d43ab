"""LoRA's products, in one launch for A and one for B.

A tile of rows is multiplied once for each adapter in it, with the other rows masked. As in `linear`, the rows are the
instruction's narrow side, so a row's sums are the same wherever it lies.
"""

from dataclasses import dataclass
from itertools import chain

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import REAL, Routing
from engine.device.cuda.launcher import Launcher, strided, tiles
from engine.device.low_rank import RANK_STEP, WIDTH_STEP, LowRank

_ROWS, _RANKS, _WIDTH = tl.constexpr(16), tl.constexpr(RANK_STEP), tl.constexpr(WIDTH_STEP)
_FEW_ROWS = 256  # up to here the rows are likely to be of different requests, and each adapter gets a program
_PAIRS = tl.constexpr(256)


@dataclass(frozen=True)
class Keyed:
    """Rows, and whose factors each takes."""

    keys: Tensor  # slot * experts + expert, or 0
    count: Tensor
    rows: int  # the most that can be live
    experts: int = 1
    sources: Tensor | None = None  # the row of the inputs that each reads


def add_low_rank(on: Launcher, out: Tensor, x: Tensor, delta: LowRank, count: Tensor, scale: float = 1.0) -> None:
    multiply(on, out, x, delta, Keyed(delta.slots, count, on.rows(out, x, delta.slots)), scale)


def aside(on: Launcher, x: Tensor, delta: LowRank, keyed: Keyed) -> tuple[Tensor, Tensor]:
    """What `with_delta` takes."""
    out = on.scratch.take("deltas", keyed.rows, sum(segment.outputs for segment in delta.segments), REAL)
    multiply(on, out, x, delta, keyed, add=False)
    return out, keyed.keys


@triton.jit
def with_delta(y, up, deltas, keys, row, live, column, outputs, GATED: tl.constexpr):
    """`y` and `up` are [columns, rows]."""
    if deltas is not None:
        inside = (tl.load(keys + row, live, 0.0) > 0)[None, :] & (column < outputs)[:, None]
        own = deltas + row.to(tl.int64)[None, :] * (1 + GATED) * outputs + column[:, None]
        y = tl.where(inside, y + tl.load(own, inside, 0.0), y)
        if GATED:
            up = tl.where(inside, up + tl.load(own + outputs, inside, 0.0), up)
    return y, up


def by_expert(on: Launcher, routing: Routing, numbers: list[int], slots: Tensor, rows: int) -> Keyed:
    """The pairings of tokens and experts. Only those of the experts in `numbers` take factors."""
    places = [numbers.index(each) if each in numbers else -1 for each in range(len(routing.counts))]
    keys, tokens = (on.scratch.take(f"adapted {each}", rows, 1, REAL) for each in ("keys", "tokens"))
    lists = routing.tokens, routing.tokens.shape[1], routing.offsets
    on.launch(_key_pairs, (len(places),), keys, tokens, *lists, on.scratch.table(*places), len(numbers), slots)
    return Keyed(keys, routing.offsets[-1:], rows, len(numbers), tokens)


@triton.jit
def _key_pairs(keys, sources, tokens, room, offsets, places, experts, slots):
    expert = tl.program_id(0)
    first, end, place = tl.load(offsets + expert), tl.load(offsets + expert + 1), tl.load(places + expert)
    for start in range(first, end, _PAIRS):
        pair = start + tl.arange(0, _PAIRS)
        token = tl.load(tokens + expert * room + pair - first, pair < end, 0)
        slot = tl.load(slots + token, (pair < end) & (place >= 0), 0.0).to(tl.int32)
        tl.store(keys + pair, tl.where(slot > 0, slot * experts + place.to(tl.int32), 0).to(tl.float32), pair < end)
        tl.store(sources + pair, token.to(tl.float32), pair < end)


def multiply(
    on: Launcher, out: Tensor, x: Tensor, delta: LowRank, keyed: Keyed, scale: float = 1.0, add: bool = True
) -> None:
    segments, turns = len(delta.segments), min(keyed.rows, _ROWS.value) if keyed.rows <= _FEW_ROWS else 1
    hidden = on.scratch.take("low rank", keyed.rows, segments * delta.most_rank, delta.factors.dtype)
    tables = *strided(delta.factors), *strided(delta.places), on.scratch.table(*chain(*delta.segments))
    both = hidden, delta.most_rank, *tables, delta.inputs, keyed.keys, keyed.count, keyed.experts, turns
    grid, widest = (tiles(keyed.rows, _ROWS.value) * turns,), max(segment.outputs for segment in delta.segments)
    source = strided(x) if x.dim() == 2 else (x, None)
    on.launch(_shrink, (*grid, delta.most_rank // RANK_STEP, segments), *source, keyed.sources, *both, num_warps=2)
    on.launch(_expand, (*grid, tiles(widest, WIDTH_STEP), segments), *strided(out), *both, scale, add)


@triton.jit
def _own_rows(keys, count, turns):
    """This program's rows and their keys. The first row with each key has that key's number, and the others -1."""
    lane = tl.arange(0, _ROWS)
    row = (tl.program_id(0) // turns * _ROWS + lane).to(tl.int64)
    key = tl.load(keys + row, row < tl.load(count), 0.0).to(tl.int32)
    earlier = tl.sum(((key[:, None] == key[None, :]) & (lane[None, :] < lane[:, None])).to(tl.int32), 1)
    leads = (key > 0) & (earlier == 0)
    return row, key, tl.where(leads, tl.cumsum(leads.to(tl.int32), 0) - 1, -1)


@triton.jit
def _factors_of(key, experts, factors, factor_stride, places, place_stride):
    """Where they begin for this program's segment, and their rank."""
    slot = (key // experts - 1).to(tl.int64)
    place = places + slot * place_stride + 2 * (key % experts * tl.num_programs(2) + tl.program_id(2))
    start, rank = tl.multiple_of(tl.load(place), _WIDTH), tl.multiple_of(tl.load(place + 1), _RANKS)
    return factors + slot * factor_stride + start, rank


@triton.jit(do_not_specialize=["experts", "turns", "place_stride"], do_not_specialize_on_alignment=["places", "count"])
def _shrink(
    x, x_stride, sources, hidden, most_rank, factors, factor_stride, places, place_stride, segments, inputs,
    keys, count, experts, turns,
):  # fmt: skip
    """Without a stride, `x` has the one input of each row that is 1."""
    row, key, number = _own_rows(keys, count, turns)
    source, first = row, tl.program_id(1) * _RANKS
    if sources is not None:
        source = tl.load(sources + row, key > 0, 0.0).to(tl.int64)
    ranks, padded = first + tl.arange(0, _RANKS), (inputs + _WIDTH - 1) // _WIDTH * _WIDTH
    target = hidden + (row[None, :] * tl.num_programs(2) + tl.program_id(2)) * most_rank + ranks[:, None]
    for turn in range(tl.program_id(0) % turns, tl.max(number) + 1, turns):
        own = tl.sum(tl.where(number == turn, key, 0))
        a, rank = _factors_of(own, experts, factors, factor_stride, places, place_stride)
        if first < rank:
            a_rows, live = a + ranks[:, None] * padded, (key == own)[None, :]
            if x_stride is None:
                total = tl.load(a_rows + tl.load(x + source[None, :], live, 0)).to(tl.float32)
            else:
                x_rows = x + source[None, :] * x_stride + tl.load(segments + 3 * tl.program_id(2))
                total = tl.full((_RANKS, _ROWS), 0.0, tl.float32)
                for start in range(0, inputs, _WIDTH):
                    at = start + tl.arange(0, _WIDTH)
                    values = tl.load(x_rows + at[:, None], live & (at[:, None] < inputs), 0.0)
                    values = values.to(factors.dtype.element_ty)
                    total = tl.dot(tl.load(a_rows + at[None, :]), values, total, input_precision="ieee")
            tl.store(target, total, live)


@triton.jit(do_not_specialize=["experts", "turns", "place_stride"], do_not_specialize_on_alignment=["places", "count"])
def _expand(
    out, out_stride, hidden, most_rank, factors, factor_stride, places, place_stride, segments, inputs,
    keys, count, experts, turns, SCALE: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    segment, first = segments + 3 * tl.program_id(2), tl.program_id(1) * _WIDTH
    outputs = tl.load(segment + 2)
    if first >= outputs:
        return
    row, key, number = _own_rows(keys, count, turns)
    column, padded = first + tl.arange(0, _WIDTH)[:, None], (inputs + _WIDTH - 1) // _WIDTH * _WIDTH
    hidden_rows = hidden + (row[None, :] * tl.num_programs(2) + tl.program_id(2)) * most_rank
    target = out + row[None, :] * out_stride + tl.load(segment + 1) + column
    for turn in range(tl.program_id(0) % turns, tl.max(number) + 1, turns):
        own = tl.sum(tl.where(number == turn, key, 0))
        a, rank = _factors_of(own, experts, factors, factor_stride, places, place_stride)
        b_rows, live = a + rank * padded + column * rank, (key == own)[None, :]
        total = tl.full((_WIDTH, _ROWS), 0.0, tl.float32)
        for start in range(0, rank, _RANKS):
            at = start + tl.arange(0, _RANKS)
            values = tl.load(hidden_rows + at[:, None], live, 0.0)
            total = tl.dot(tl.load(b_rows + at[None, :]), values, total, input_precision="ieee")
        inside, total = live & (column < outputs), total * SCALE
        if ADD:
            inside &= rank > 0
            total += tl.load(target, inside, 0.0).to(tl.float32)
        tl.store(target, total, inside)
