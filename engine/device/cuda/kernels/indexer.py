"""The sparse indexer: ranks every position for each token, and keeps the best without sorting.

A rank is a score's bits, made into an integer that is lower where the score is higher.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import REAL, Batch, Latents
from engine.device.cuda.kernels.heads import by_head
from engine.device.cuda.kernels.rows import own_tile
from engine.device.cuda.kernels.selection import keep
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles

_KEYS, _LANES, _BINS = tl.constexpr(64), tl.constexpr(4096), tl.constexpr(256)
_RANK_BYTES = 64 << 20
_NORMED = 1024  # numbers for each program
_FEWEST_PROGRAMS = 8  # for a token, since one in a batch may have far more positions than the others


def layer_norm(on: Launcher, x: Tensor, weight: Tensor, bias: Tensor, eps: float, count: Tensor) -> None:
    columns = max(power_of_two(x.shape[1]), 32)
    rows = max(_NORMED // columns, 1)
    operands = *strided(x), weight, bias, eps, count, x.shape[1]
    on.launch(_layer_norm, (tiles(on.rows(x), rows), 1), *operands, rows, columns)


@triton.jit
def _layer_norm(x, stride, weight, bias, eps, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, _, inside = own_tile(count, width, ROWS, COLUMNS)
    values = tl.load(x + row * stride + column, inside, 0.0)
    values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    values = values * tl.load(weight + column, column < width) + tl.load(bias + column, column < width)
    tl.debug_barrier()
    tl.store(x + row * stride + column, values, inside)


def select_positions(
    on: Launcher, queries: Tensor, weights: Tensor, keys: Tensor, layer: Latents, batch: Batch
) -> None:
    """Tokens go in waves, which bounds the memory for their ranks."""
    assert layer.selection is not None and layer.selection.is_contiguous()
    (_, heads, dim), rows = queries.shape, on.rows(queries, batch.positions)
    length = tiles(batch.rows.pages.shape[1] * batch.rows.page_size, _KEYS.value) * _KEYS.value
    wave = max(min(rows, _RANK_BYTES // (length * REAL.itemsize)), 1)
    ranks, top_k = on.scratch.take("ranks", wave, length, REAL), layer.selection.shape[1]
    programs = min(max(tiles(4 * on.runtime.processors, wave), _FEWEST_PROGRAMS), length // _KEYS.value)
    pages = *strided(keys), *strided(batch.rows.pages), batch.token_rows, batch.rows.page_size
    shape = heads, max(power_of_two(heads), 16), dim, max(power_of_two(dim), 16)
    for start in range(0, rows, wave):
        tokens, size = (ranks, length, start, batch.token_count, batch.positions, layer.first, top_k), rows - start
        if length > top_k:
            operands = *tokens, *by_head(queries), *strided(weights), *pages
            on.launch(_rank_positions, (min(wave, size), programs), *operands, *shape, num_stages=3)
        on.launch(_select_positions, (min(wave, size),), *tokens, layer.selection, num_warps=16, num_stages=1)


@triton.jit(do_not_specialize=["start", "first", "top_k"])
def _rank_positions(
    ranks, length, start, count, positions, first, top_k, queries, stride, head_stride, weights, weight_stride,
    keys, page_stride, tables, table_stride, token_rows,
    PAGE: tl.constexpr, HEAD: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token = start + tl.program_id(0).to(tl.int64)
    if token >= tl.load(count):
        return
    size = tl.load(positions + token) + 1 - first
    if size <= top_k:
        return
    head, dim = tl.arange(0, HEADS), tl.arange(0, DIMS)[None, :]
    q = tl.load(queries + token * stride + head[:, None] * head_stride + dim, (head < HEAD)[:, None] & (dim < DIM), 0.0)
    weight = tl.load(weights + token * weight_stride + head, head < HEAD, 0.0)
    table, own = tables + tl.load(token_rows + token).to(tl.int64) * table_stride, ranks + tl.program_id(0) * length
    for begin in range(tl.program_id(1) * _KEYS, size, tl.num_programs(1) * _KEYS):
        at = begin + tl.arange(0, _KEYS)
        page = tl.load(table + (first + at) // PAGE, at < size, 0).to(tl.int64)
        key = keys + (page * page_stride + (first + at) % PAGE * DIM)[:, None] + dim
        scores = tl.dot(tl.load(key, (at < size)[:, None] & (dim < DIM), 0.0), tl.trans(q), input_precision="ieee")
        score = tl.sum(tl.where(scores < 0, 0.0, scores) * weight[None, :], 1)
        score = tl.where(score == score, score, -float("inf"))
        bits = tl.where(score == 0, 0, score.to(tl.int32, bitcast=True))  # both zeros are equal
        tl.store(own + at, tl.where(bits < 0, bits & 0x7FFFFFFF, -bits).to(tl.float32, bitcast=True), at < size)


@triton.jit(do_not_specialize=["start", "first", "top_k"])
def _select_positions(ranks, length, start, count, positions, first, top_k, selection):
    token = start + tl.program_id(0).to(tl.int64)
    if token >= tl.load(count):
        return
    size, own = tl.load(positions + token) + 1 - first, ranks + tl.program_id(0) * length
    chosen = selection + token * top_k
    if size > top_k:
        cut, ties = _cut(own, size, top_k)
        keep(own, chosen, size, size, cut, ties, _LANES)
    if (size <= top_k) | (first > 0):
        for begin in range(0, top_k, _LANES):
            at = begin + tl.arange(0, _LANES)
            place = tl.where(size > top_k, tl.load(chosen + at, at < top_k), at)
            tl.debug_barrier()
            tl.store(chosen + at, first + place, at < tl.minimum(size, top_k))


@triton.jit
def _cut(ranks, size, top_k):
    """The last rank to be kept, found a byte at a time, and how many that equal it are."""
    found, lacking = 0, top_k
    for shift in tl.static_range(24, -8, -8):
        counts, lowest = tl.full((_BINS,), 0, tl.int32), -_BINS // 2 if shift == 24 else found * _BINS
        for begin in range(0, size, _LANES):
            at = begin + tl.arange(0, _LANES)
            high = tl.load(ranks + at, at < size, 0.0).to(tl.int32, bitcast=True) >> shift
            inside = (at < size) & (high >= lowest) & (high <= lowest + (_BINS - 1))
            counts += tl.histogram(tl.where(inside, high - lowest, 0), _BINS, mask=inside)
        short = tl.cumsum(counts, 0) < lacking
        found, lacking = lowest + tl.sum(short.to(tl.int32)), lacking - tl.sum(tl.where(short, counts, 0))
    return found, lacking
