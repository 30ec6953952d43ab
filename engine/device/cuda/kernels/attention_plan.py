"""Divides a batch's attention into items of work, once for all the layers that are alike. It decides no bit.

Entries are the batch's tokens, or its outputs. A tile is a run of one row's entries, whose positions rise. An item is a
tile with all its keys or, if that would leave the rest of the GPU idle, with one segment of them. Such an item leaves a
part for each of its entries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import INT, Attention, Batch
from engine.device.cuda.launcher import Launcher

SEGMENT = tl.constexpr(256)
ITEM, FOLD = tl.constexpr(6), tl.constexpr(3)
_LANES = tl.constexpr(128)
_NO_WINDOW = 1 << 30


class AttentionPlan(NamedTuple):
    item_count: Tensor
    items: Tensor  # first entry, number of entries, row, first key, end of keys, and first part or -1
    folds: Tensor  # for each entry: its first part, the distance to its next, and how many it has


def entries(batch: Batch, layer: Attention, outputs_only: bool) -> tuple[Tensor, Tensor, int, int, int]:
    """As kernels take them, with what limits the keys that they see."""
    indexed = len(batch.output_index) if outputs_only else 0
    return batch.positions, batch.output_index, indexed, layer.window or _NO_WINDOW, layer.first


@triton.jit
def token_of(index, indexed, entry):
    """One compiled kernel serves tokens and outputs, so their bits agree."""
    return tl.load(index + entry, entry < indexed, entry)


def plan_attention(
    on: Launcher, batch: Batch, layer: Attention, outputs_only: bool, rows: int, tile: int, room: int, spread: int
) -> AttentionPlan:
    """A tile has up to `tile` entries, and is split if its share of all work is over `entries / spread`.

    There is `room` for so many parts. Tiles that come after it is used up stay whole.
    """
    name = f"attention plan {layer.window, layer.first, outputs_only, tile, spread, layer.heads, layer.head_dim}"
    sizes = {"count": (1, 1), "items": (rows + room, ITEM.value), "folds": (rows, FOLD.value), "leaders": (rows + 1, 1)}
    *plan, leaders = (on.scratch.take(f"{name} {part}", *size, INT) for part, size in sizes.items())
    if name not in on.planned:
        on.planned.add(name)
        count = batch.output_count if outputs_only else batch.token_count
        operands = *plan, leaders, count, batch.token_rows, *entries(batch, layer, outputs_only)
        on.launch(_plan_attention, (1,), *operands, tile, room, spread, num_stages=1)
    return AttentionPlan(*plan)


@triton.jit(do_not_specialize=["indexed", "window", "first", "tile", "room", "spread"])
def _plan_attention(
    item_count, items, folds, leaders, count, token_rows, positions, index, indexed, window, first, tile, room, spread
):
    live, tiles = tl.load(count), 0
    for start in range(0, live, _LANES):
        entry = start + tl.arange(0, _LANES)
        row = tl.load(token_rows + token_of(index, indexed, tl.minimum(entry, live - 1)))
        before = tl.load(token_rows + token_of(index, indexed, tl.maximum(tl.minimum(entry, live) - 1, 0)))
        leads = ((entry < live) & ((entry % tile == 0) | (row != before))).to(tl.int32)
        tl.store(leaders + tiles + tl.cumsum(leads, 0) - 1, entry, leads != 0)
        tiles += tl.sum(leads)
    tl.store(leaders + tiles, live)
    tl.debug_barrier()

    work, listed, asked = 0, 0, 0
    for start in range(0, tiles, _LANES):
        work += tl.sum(_tiles(leaders, start, tiles, positions, index, indexed, window, first)[4])
    for start in range(0, tiles, _LANES):
        leader, size, begin, end, segments = _tiles(leaders, start, tiles, positions, index, indexed, window, first)
        wanted = tl.where((segments > 1) & (segments.to(tl.int64) * spread > size.to(tl.int64) * work), segments, 0)
        part = asked + tl.cumsum(wanted * size, 0) - wanted * size
        splits = (wanted > 0) & (part + wanted * size <= room)
        pieces = tl.where(splits, segments, tl.minimum(size, 1))
        own_items = items + (listed + tl.cumsum(pieces, 0) - pieces) * ITEM
        row = tl.load(token_rows + token_of(index, indexed, leader))
        for piece in range(tl.max(pieces)):
            item, has, low = own_items + piece * ITEM, piece < pieces, (begin // SEGMENT + piece) * SEGMENT
            tl.store(item, leader, has)
            tl.store(item + 1, size, has)
            tl.store(item + 2, row, has)
            tl.store(item + 3, tl.maximum(begin, low), has)
            tl.store(item + 4, tl.where(splits, tl.minimum(end, low + SEGMENT), end), has)
            tl.store(item + 5, tl.where(splits, part + piece * size, -1), has)
        for member in range(tl.max(size)):
            fold = folds + (leader + member) * FOLD
            tl.store(fold, part + member, member < size)
            tl.store(fold + 1, size, member < size)
            tl.store(fold + 2, tl.where(splits, segments, 0), member < size)
        listed += tl.sum(pieces)
        asked = tl.minimum(asked + tl.sum(wanted * size), room)
    tl.store(item_count, listed)


@triton.jit
def _tiles(leaders, start, tiles, positions, index, indexed, window, first):
    """Of some tiles: the first entry, the number of entries, the range of keys, and the number of its segments."""
    tile = start + tl.arange(0, _LANES)
    leader, after = tl.load(leaders + tile, tile < tiles, 0), tl.load(leaders + tile + 1, tile < tiles, 0)
    end = tl.load(positions + token_of(index, indexed, tl.maximum(after - 1, 0))) + 1
    begin = tl.maximum(tl.load(positions + token_of(index, indexed, leader)) + 1 - window, tl.minimum(first, end - 1))
    segments = tl.where(tile < tiles, (end - 1) // SEGMENT - begin // SEGMENT + 1, 0)
    return leader, after - leader, begin, end, segments
