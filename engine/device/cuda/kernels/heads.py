"""Kernels that treat each head of a row by itself. Their operands are [rows, heads, numbers]."""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import Batch
from engine.device.cuda.kernels.linear import product
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles
from engine.device.interface import Matrix

_HEADS = tl.constexpr(32)  # that a program rotates
_COLUMNS, _DEPTH = tl.constexpr(64), tl.constexpr(64)


def by_head(heads: Tensor) -> tuple[Tensor, int, int]:
    """As kernels take them: their address, and the distances between rows and between heads."""
    return *strided(heads[:, 0]), heads.stride(1)


def rotate(on: Launcher, out: Tensor, x: Tensor, rotation: Tensor, batch: Batch, interleaved: bool) -> None:
    _, heads, width = x.shape
    grid = tiles(on.rows(out, x, batch.positions) * heads, _HEADS.value), 1
    operands = *by_head(out), *by_head(x), rotation, batch.positions, batch.token_count, heads
    on.launch(_rotate, grid, *operands, width // 2, power_of_two(width // 2), interleaved)


@triton.jit
def _rotate(
    out, out_stride, out_head_stride, x, x_stride, x_head_stride, rotation, positions, count, heads,
    HALF: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    lane, pair = tl.program_id(0) * _HEADS + tl.arange(0, _HEADS)[:, None], tl.arange(0, PAIRS)[None, :]
    token, head = (lane // heads).to(tl.int64), lane % heads
    live = token < tl.load(count)
    inside, first, apart = live & (pair < HALF), 2 * pair if INTERLEAVED else pair, 1 if INTERLEAVED else HALF
    source, angles = x + token * x_stride + head * x_head_stride + first, rotation + pair
    angles += tl.load(positions + token, live, 0) * 2 * HALF
    a, b = tl.load(source, inside).to(tl.float32), tl.load(source + apart, inside).to(tl.float32)
    cos, sin = tl.load(angles, inside), tl.load(angles + HALF, inside)
    target = out + token * out_stride + head * out_head_stride + first
    tl.debug_barrier()
    tl.store(target, a * cos - b * sin, inside)
    tl.store(target + apart, b * cos + a * sin, inside)


def linear_by_head(on: Launcher, out: Tensor, x: Tensor, weight: Matrix, count: Tensor) -> None:
    (_, heads, inputs), outputs, rows = x.shape, out.shape[2], on.rows(out, x)
    if (out.shape[1], heads * outputs, inputs) != (heads, weight.outputs, weight.inputs):
        raise ValueError(f"a matrix of shape {(weight.outputs, weight.inputs)} cannot map {x.shape} to {out.shape}")
    tile_rows = 16 if rows <= 16 else 64  # as in `linear`, it changes no bit
    grid = tiles(rows, tile_rows), tiles(outputs, _COLUMNS.value), heads
    operands = *by_head(out), *by_head(x), *strided(weight.data[0]), outputs, inputs, count
    on.launch(_linear_by_head, grid, *operands, tile_rows)


@triton.jit
def _linear_by_head(
    out, out_stride, out_head_stride, x, x_stride, x_head_stride, weights, stride, outputs, inputs, count,
    ROWS: tl.constexpr,
):  # fmt: skip
    first, end, head = tl.program_id(0) * ROWS, tl.load(count), tl.program_id(2).to(tl.int64)
    if first >= end:
        return
    row, column = (first + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    weight_rows = weights + (head * outputs + tl.minimum(column, outputs - 1)) * stride
    y, _ = product(x + row * x_stride + head * x_head_stride, row < end, weight_rows, 0, 0, inputs, 0, False, _DEPTH)
    target = out + row[None, :] * out_stride + head * out_head_stride + column[:, None]
    tl.store(target, y, (row < end)[None, :] & (column < outputs)[:, None])
