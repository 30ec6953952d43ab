"""Paged attention on tensor cores.

Keys are taken KEYS at a time at fixed absolute positions, within segments that each start afresh and are folded left
to right. Keys that a token does not see leave its state exactly as it was. So a token gets the same bits whichever
tokens share its tile, and whether one program folds its segments or several leave them for `_fold_parts`.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import REAL, Attention, Batch
from engine.device.cuda.kernels.activation import tanh
from engine.device.cuda.kernels.attention_plan import FOLD, ITEM, SEGMENT, entries, plan_attention, token_of
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles

_QUERIES = 64  # in a tile: the heads that share a KV head, for each of several tokens of one row
_NOTHING = tl.constexpr(-1e30)  # the highest score before any is seen. It is finite, so it can be subtracted.
_EXTRA = tl.constexpr(4)  # numbers after a part's sums: its top, its mass, and padding for wide loads
_LOG2_E = tl.constexpr(1.4426950408889634)
_PART_BYTES = 64 << 20
# For each generation of tensor cores, the KEYS and warps that fit its registers. Both decide bits.
_BLOCKS, _OTHERS = {9: (64, 4), 10: (64, 8), 11: (64, 8)}, (32, 4)


def attend(
    on: Launcher,
    out: Tensor,
    qkv: Tensor,
    layer: Attention,
    batch: Batch,
    outputs_only: bool = False,
    stages: int = 3,
    spread: int = 8,
) -> None:
    """`stages` of loads are in flight. A lone token is split if it is over 1 / `spread` of a program's fair share.

    Neither changes a bit.
    """
    rows = on.rows(out, batch.output_index if outputs_only else batch.positions)
    group, dims = layer.heads // layer.kv_heads, max(power_of_two(layer.head_dim), 16)
    queries, cap = max(_QUERIES, power_of_two(group)), layer.soft_cap * _LOG2_E.value  # scores are powers of 2
    scale = (layer.scale or 1 / math.sqrt(layer.head_dim)) * _LOG2_E.value
    segments, width = tiles(batch.rows.pages.shape[1] * batch.rows.page_size, SEGMENT.value), dims + _EXTRA.value
    room = min(rows * segments, _PART_BYTES // (layer.heads * width * REAL.itemsize)) if segments > 1 else 0
    parts = on.scratch.take("attention parts", max(room, 1), layer.heads * width, REAL)
    at_once = tiles(2 * on.runtime.processors, layer.kv_heads)  # items; two programs fit a processor
    plan = plan_attention(on, batch, layer, outputs_only, rows, queries // group, room, spread * at_once)
    programs = min(rows * segments, max(at_once, min(rows, rows * group // queries + len(batch.spans.table))))
    pages = *strided(layer.kv), *strided(batch.rows.pages), batch.rows.page_size
    results = *strided(out), parts, len(parts), layer.sinks
    shape = {"GROUP": group, "DIM": layer.head_dim, "DIMS": dims}
    operands = *results, plan.item_count, plan.items, *entries(batch, layer, outputs_only), *strided(qkv), scale, *pages
    keys, warps = _BLOCKS.get(on.runtime.capability // 10, _OTHERS)
    keys //= 1 + (dims > 256)  # or Gemma 4's widest heads would not fit an L40S's shared memory
    # A page number is loaded ahead of its keys, so each further block in flight takes two stages.
    blocks = (on.runtime.shared_memory // (dims * layer.kv.itemsize) - queries) // (2 * keys)
    options = {"num_stages": max(1, min(stages, 2 * blocks - 1)), "num_warps": warps}
    on.launch(_attend, (layer.kv_heads, programs), *operands, cap, keys, queries, **shape, **options)
    if room:
        count = batch.output_count if outputs_only else batch.token_count
        on.launch(_fold_parts, (rows, layer.kv_heads), *results, plan.folds, count, power_of_two(group), **shape)


@triton.jit(do_not_specialize=["room", "indexed", "window", "first"])
def _attend(
    out, out_stride, parts, room, sinks, item_count, items, positions, index, indexed, window, first, qkv, qkv_stride,
    scale, kv, page_stride, tables, table_stride, PAGE: tl.constexpr, CAP: tl.constexpr, KEYS: tl.constexpr,
    QUERIES: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    count, keys, dim = tl.load(item_count), kv + tl.program_id(0) * 2 * PAGE * DIM, tl.arange(0, DIMS)[None, :]
    for turn in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        item = items + (count - 1 - turn) * ITEM  # a prompt's last tiles take longest
        entry, head, ours = _lanes(item, QUERIES, GROUP)
        token, table = token_of(index, indexed, entry), tables + tl.load(item + 2).to(tl.int64) * table_stride
        begin, end = tl.load(item + 3), tl.load(item + 4)
        newest = tl.load(positions + token, ours, -1)
        oldest = tl.maximum(newest + 1 - window, first)
        q = tl.load(qkv + (token.to(tl.int64) * qkv_stride + head * DIM)[:, None] + dim, dim < DIM, 0.0)
        q = q.to(kv.dtype.element_ty)

        all_top, all_mass, all_sums = _nothing(QUERIES, DIMS)
        top, mass, sums = _nothing(QUERIES, DIMS)
        for start in range(begin // KEYS * KEYS, end, KEYS):
            position = start + tl.arange(0, KEYS)
            written = (position >= begin) & (position < end)
            page = tl.load(table + position // PAGE, written, 0).to(tl.int64)
            key = keys + (page * page_stride + position % PAGE * DIM)[:, None] + dim
            loaded = written[:, None] & (dim < DIM)
            scores = tl.dot(q, tl.trans(tl.load(key, loaded, 0.0)), input_precision="ieee") * scale
            if CAP > 0:
                scores = CAP * tanh(scores * (1 / CAP))
            # Here, the last block's product has finished. A loop for each segment would empty the pipeline of loads.
            if start % SEGMENT.value == 0:
                all_top, all_mass, all_sums = _fold(all_top, all_mass, all_sums, top, mass, sums)
                top, mass, sums = _nothing(QUERIES, DIMS)
            seen = (position[None, :] >= oldest[:, None]) & (position[None, :] <= newest[:, None])
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
            top, mass = higher, mass * fade + tl.sum(weights, 1)
            values = tl.load(key + PAGE * DIM, loaded, 0.0)
            sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
        top, mass, sums = _fold(all_top, all_mass, all_sums, top, mass, sums)

        entry, head, ours = _lanes(item, QUERIES, GROUP)
        first_part = tl.load(item + 5)
        if first_part < 0:
            target = out + (entry.to(tl.int64) * out_stride + head * DIM)[:, None] + dim
            tl.store(target, _mean(top, mass, sums, sinks, head), ours[:, None] & (dim < DIM))
        else:
            part = _part(parts, room, tl.program_id(0), first_part, tl.arange(0, QUERIES), GROUP, DIMS)
            tl.store(part[:, None] + dim, sums, ours[:, None])
            tl.store(part + DIMS, top, ours)
            tl.store(part + DIMS + 1, mass, ours)


@triton.jit(do_not_specialize=["room"])
def _fold_parts(
    out, out_stride, parts, room, sinks, folds, count,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0)
    if entry >= tl.load(count):
        return
    fold = folds + entry * FOLD
    first_part, step, number = tl.load(fold), tl.load(fold + 1), tl.load(fold + 2)
    if number == 0:
        return
    lane, dim = tl.arange(0, HEADS), tl.arange(0, DIMS)[None, :]
    top, mass, sums = _nothing(HEADS, DIMS)
    for turn in tl.range(number, loop_unroll_factor=8):  # so that the loads overlap
        part = _part(parts, room, tl.program_id(1), first_part + turn * step, tl.minimum(lane, GROUP - 1), GROUP, DIMS)
        its_top, its_mass, its_sums = tl.load(part + DIMS), tl.load(part + DIMS + 1), tl.load(part[:, None] + dim)
        top, mass, sums = _fold(top, mass, sums, its_top, its_mass, its_sums)
    head = tl.program_id(1) * GROUP + tl.minimum(lane, GROUP - 1)
    target = out + (entry.to(tl.int64) * out_stride + head * DIM)[:, None] + dim
    tl.store(target, _mean(top, mass, sums, sinks, head), (lane < GROUP)[:, None] & (dim < DIM))


@triton.jit
def _lanes(item, QUERIES: tl.constexpr, GROUP: tl.constexpr):
    """Each lane's entry and head, and whether it is in use.

    All come from volatile loads. Otherwise the compiler would hold them in registers through the loop over keys.
    """
    lane = tl.arange(0, QUERIES)
    ours = lane < tl.load(item + 1, volatile=True) * GROUP
    query = (tl.load(item, volatile=True) * GROUP + tl.where(ours, lane, 0)).to(tl.uint32)
    return (query // GROUP).to(tl.int32), tl.program_id(0) * GROUP + (query % GROUP).to(tl.int32), ours


@triton.jit
def _part(parts, room, kv_head, number, lane, GROUP: tl.constexpr, DIMS: tl.constexpr):
    """A tile's lanes lie side by side, so that one register addresses them all."""
    return parts + (kv_head * room + number).to(tl.int64) * GROUP * (DIMS + _EXTRA) + lane * (DIMS + _EXTRA)


@triton.jit
def _nothing(QUERIES: tl.constexpr, DIMS: tl.constexpr):
    mass = tl.full((QUERIES,), 0.0, tl.float32)
    return mass + _NOTHING, mass, tl.full((QUERIES, DIMS), 0.0, tl.float32)


@triton.jit
def _fold(top, mass, sums, next_top, next_mass, next_sums):
    higher = tl.maximum(top, next_top)
    fade, next_fade = tl.exp2(top - higher), tl.exp2(next_top - higher)
    return higher, mass * fade + next_mass * next_fade, sums * fade[:, None] + next_sums * next_fade[:, None]


@triton.jit
def _mean(top, mass, sums, sinks, head):
    """Zeros for a token that sees nothing."""
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * _LOG2_E - top)
    return sums * tl.where(mass == 0, 0.0, tl.div_rn(1.0, mass))[:, None]
