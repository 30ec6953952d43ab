"""Latent attention on tensor cores. It is planned, and its segments are folded, as in `attention`.

A tile is a fixed number of one token's heads, however many a rank has, and they are the instruction's narrow side.
A selection of k positions is planned as a window of k, whose places then stand for the selected positions.
"""

# mypy: disable-error-code="assignment"
# Triton builds a tuple by adding to an empty one.

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import REAL, Attention, Batch, Latents
from engine.device.cuda.kernels import attention
from engine.device.cuda.kernels.attention import _fold, _fold_parts, _mean, _nothing, _part
from engine.device.cuda.kernels.attention_plan import ITEM, SEGMENT, entries, plan_attention, token_of
from engine.device.cuda.kernels.heads import by_head
from engine.device.cuda.launcher import TALLEST_GRID, Launcher, power_of_two, strided, tiles

# For each generation of tensor cores, the HEADS and KEYS that fit at a width of 576. These and the strip decide bits.
_TILES, _OTHERS, _FLOAT32 = {9: (32, 64), 10: (16, 64), 11: (16, 64)}, (16, 32), (16, 16)
_STRIP = tl.constexpr(128)
_PART_BYTES = 256 << 20  # a part of 128 heads takes 258 KiB
_SPREAD = 4  # a token is split if it is over 1 / this of a program's fair share


def attend_latent(
    on: Launcher, out: Tensor, queries: Tensor, layer: Latents, batch: Batch, outputs_only: bool = False
) -> None:
    (_, heads, dim), key_dim, selection = out.shape, queries.shape[2], layer.selection
    rows, dims = on.rows(out, batch.output_index if outputs_only else batch.positions), max(power_of_two(dim), 16)
    window = 0 if selection is None else selection.shape[1]
    planned = Attention(heads, 1, dim, None, layer.kv, window, layer.first)
    segments = tiles(batch.rows.pages.shape[1] * batch.rows.page_size, SEGMENT.value)
    segments = min(segments, tiles(window, SEGMENT.value) + 1) if window else segments
    width = heads * (dims + attention._EXTRA.value)
    room = min(rows * segments, _PART_BYTES // (width * REAL.itemsize)) if segments > 1 else 0
    parts = on.scratch.take("attention parts", max(room, 1), width, REAL)
    generation = on.runtime.capability // 10
    lanes, keys = _FLOAT32 if layer.kv.dtype == REAL else _TILES.get(generation, _OTHERS)
    # On sm100, triton 3.6 gives a second stage more shared memory than there is.
    options = {"num_warps": 8, "num_stages": 1 if layer.kv.dtype == REAL or generation in (10, 11) else 3}
    at_once = tiles(on.runtime.processors, tiles(heads, lanes))
    plan = plan_attention(on, batch, planned, outputs_only, rows, 1, room, _SPREAD * at_once)
    results = *strided(out.view(len(out), -1)), parts, len(parts)
    pages = *strided(layer.kv), *strided(batch.rows.pages), selection, batch.rows.page_size
    operands = *results, plan.item_count, plan.items, *entries(batch, planned, outputs_only), *by_head(queries), heads
    shape = keys, lanes, dim, dims, key_dim - dim, max(power_of_two(key_dim - dim), 16)
    grid = tiles(heads, lanes), min(rows * segments, max(at_once, rows), TALLEST_GRID)
    on.launch(_attend_latent, grid, *operands, layer.scale * attention._LOG2_E.value, *pages, *shape, **options)
    if room:
        count = batch.output_count if outputs_only else batch.token_count
        on.launch(_fold_parts, (rows, heads), *results, None, plan.folds, count, 1, 1, dim, dims)


@triton.jit(do_not_specialize=["room", "indexed", "window", "first", "heads"])
def _attend_latent(
    out, out_stride, parts, room, item_count, items, positions, index, indexed, window, first, queries, stride,
    head_stride, heads, scale, kv, page_stride, tables, table_stride, selection, PAGE: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr, REST: tl.constexpr,
    RESTS: tl.constexpr,
):  # fmt: skip
    """A key is DIM numbers that are also its value, and a REST.

    Values go in strips, so that a thread loads from few keys and needs few registers for their addresses.
    """
    STRIP: tl.constexpr = min(DIMS, _STRIP)
    count, dim, rest = tl.load(item_count), tl.arange(0, STRIP)[None, :], tl.arange(0, RESTS)[None, :]
    for turn in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        item = items + (count - 1 - turn) * ITEM  # a prompt's last tokens take longest
        token = token_of(index, indexed, tl.load(item)).to(tl.int64)
        table, end = tables + tl.load(item + 2).to(tl.int64) * table_stride, tl.load(item + 4)
        oldest = tl.maximum(tl.load(positions + token) + 1 - window, first)
        begin, head = tl.maximum(tl.load(item + 3), oldest), tl.program_id(0) * HEADS + tl.arange(0, HEADS)
        query = queries + token * stride + tl.minimum(head, heads - 1)[:, None] * head_stride
        q_rest, q, sums = tl.trans(tl.load(query + DIM + rest, rest < REST, 0.0)), (), ()
        top, mass, blank = _nothing(HEADS, STRIP)
        for left in tl.static_range(0, DIM, STRIP):
            q += (tl.trans(tl.load(query + left + dim, left + dim < DIM, 0.0)),)
            sums += (tl.trans(blank),)
        all_top, all_mass, all_sums, blanks = top, mass, sums, sums
        # What the compiler would move out of this loop costs more in registers than it saves.
        for start in tl.range(begin // KEYS * KEYS, end, KEYS, disable_licm=True):
            position = start + tl.arange(0, KEYS)
            seen = (position >= begin) & (position < end)
            if selection is not None:
                position = tl.load(selection + token * window + (position - oldest), seen, 0)
            page = tl.load(table + position // PAGE, seen, 0).to(tl.int64)
            key, values = kv + (page * page_stride + position % PAGE * (DIM + REST))[:, None], ()
            rests = tl.load(key + DIM + rest, seen[:, None] & (rest < REST), 0.0)
            scores = tl.dot(rests, q_rest, input_precision="ieee")
            for i in tl.static_range(len(q)):
                values += (tl.load(key + i * STRIP + dim, seen[:, None] & (i * STRIP + dim < DIM), 0.0),)
                scores = tl.dot(values[i], q[i], scores, input_precision="ieee")
            if start % SEGMENT.value == 0:
                all_top, all_mass, all_sums = _fold_strips(all_top, all_mass, all_sums, top, mass, sums)
                top, mass = _nothing(HEADS, STRIP)[:2]
                sums = blanks
            scores = tl.where(seen[:, None], scores * scale, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 0))
            weights, fade, added = tl.exp2(scores - higher[None, :]), tl.exp2(top - higher), ()
            top, mass, weights = higher, mass * fade + tl.sum(weights, 0), weights.to(kv.dtype.element_ty)
            for i in tl.static_range(len(q)):
                added += (tl.dot(tl.trans(values[i]), weights, sums[i] * fade[None, :], input_precision="ieee"),)
            sums = added
        top, mass, sums = _fold_strips(all_top, all_mass, all_sums, top, mass, sums)

        entry, first_part, ours = tl.load(item, volatile=True), tl.load(item + 5), head < heads
        if first_part < 0:
            target = out + entry.to(tl.int64) * out_stride + (head * DIM)[:, None] + dim
            for i in tl.static_range(len(q)):
                mean = _mean(top, mass, tl.trans(sums[i]), None, head)
                tl.store(target + i * STRIP, mean, ours[:, None] & (i * STRIP + dim < DIM))
        else:
            part = _part(parts, room, head, first_part, 0, 1, DIMS)
            for i in tl.static_range(len(q)):
                tl.store(part[:, None] + i * STRIP + dim, tl.trans(sums[i]), ours[:, None])
            tl.store(part + DIMS, top, ours)
            tl.store(part + DIMS + 1, mass, ours)


@triton.jit
def _fold_strips(top, mass, sums, next_top, next_mass, next_sums):
    folded = ()
    for i in tl.static_range(len(sums)):
        higher, total, strip = _fold(top, mass, tl.trans(sums[i]), next_top, next_mass, tl.trans(next_sums[i]))
        folded += (tl.trans(strip),)
    return higher, total, folded
