"""Matrix products on tensor cores.

A program computes weights @ x.T, so the tokens are the instruction's narrow side. One row and 512 then use the same
instruction, which takes 16 inputs at a time, in order, into one accumulator. A long sum is cut into parts that the
number of inputs fixes, and they are added left to right: by one program, or by the last to finish of several. No tile
changes that order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.activation import SILU, Activation
from engine.device.buffers import INT, REAL
from engine.device.cuda.kernels.activation import SQUARED_RELU, activated, formula
from engine.device.cuda.kernels.low_rank import Keyed, aside, with_delta
from engine.device.cuda.kernels.quantized import coding, inputs_at, weights_at
from engine.device.cuda.kernels.rows import gather
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles
from engine.device.interface import Matrix
from engine.device.low_rank import LowRank

# These decide bits.
_SHALLOWEST, _DEEPEST = 64, 256
_SHORTEST_PART, _MOST_PARTS = 1024, 8

_FEW_ROWS, _WIDEST = 16, 128


class Tile(NamedTuple):
    """How a product is laid out on a GPU. Nothing here changes a bit."""

    rows: int
    columns: int
    depth: int
    stages: int
    split: bool = False  # a program for each part of the sum

    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return shape | {"num_warps": self.columns // 16, "num_stages": self.stages}


def padded(outputs: int, inputs: int) -> tuple[int, int]:
    """A packed matrix has zeros up to this shape, so that no load of weights needs a mask."""
    return tiles(outputs, _WIDEST) * _WIDEST, tiles(inputs, _SHALLOWEST) * _SHALLOWEST


def sum_parts(weight: Matrix) -> tuple[int, int]:
    """How many parts a sum has, and their length. Outputs have no say, since ranks divide them.

    A gated matrix has many outputs, and no registers for a second pair of accumulators, so its sums stay whole.
    """
    if weight.gated:
        return 1, 0
    length = max(_SHORTEST_PART, tiles(weight.inputs, _MOST_PARTS * _DEEPEST) * _DEEPEST)
    return tiles(weight.inputs, length), length


def choose_tile(
    on: Launcher, rows: int, weight: Matrix, matrices: int = 1, parts: int = 1, adapted: bool = False
) -> Tile:
    """Few rows wait for memory, so all their programs should run at once. Many get the largest tile that fills it."""
    processors, shared_memory = on.runtime.processors, on.runtime.shared_memory
    fills = 4 * matrices * tiles(rows, _WIDEST) * tiles(weight.outputs, _WIDEST) >= 3 * processors
    fills &= not (weight.format and weight.gated and on.runtime.capability < 90)  # two tiles of codes would spill
    fills &= not adapted  # and so would deltas
    tile_rows = _FEW_ROWS if rows <= _FEW_ROWS else _WIDEST if rows > 64 and fills else 64
    columns = max(tile_rows, 64)
    programs = matrices * tiles(rows, tile_rows) * tiles(weight.outputs, columns)
    split = parts > 1 and tile_rows < _WIDEST and 10 * programs < 9 * processors
    input_bytes = (len(weight.data) * columns + tile_rows) * weight.data.itemsize
    sharers = 1 if tile_rows == _WIDEST else min(tiles(programs * (parts if split else 1), processors), 4)
    room = max(shared_memory // sharers, min(shared_memory, 3 * _SHALLOWEST * input_bytes)) // input_bytes
    depth = {_FEW_ROWS: _DEEPEST, 64: 128, _WIDEST: _SHALLOWEST}[tile_rows]
    while depth > _SHALLOWEST and (padded(0, weight.inputs)[1] % depth or room < 4 * depth):
        depth //= 2
    return Tile(tile_rows, columns, depth, max(1, min(room // depth, 4 if tile_rows == _WIDEST else 6)), split)


def packed(weight: Matrix) -> tuple[Tensor, int, int, int, int]:
    """A matrix as kernels take it: its address, the distances to its up half and between its rows, and its shape."""
    return weight.data, weight.data.stride(0), weight.data.stride(1), weight.outputs, weight.inputs


def rounded(on: Launcher, x: Tensor, weight: Matrix, rows: int, count: Tensor) -> Tensor:
    """`x` in the weights' dtype. A decoder's kernels write it so; a draft head's inputs take this launch."""
    if x.dtype == weight.data.dtype:
        return x
    copy = on.scratch.take("rounded", rows, weight.inputs, weight.data.dtype)
    gather(on, copy, x, None, count)
    return copy


@triton.jit
def product(
    x_rows, live, weights, weight_rows, up_offset, begin, end,
    PART: tl.constexpr, GATED: tl.constexpr, CODING: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[columns, rows]: the products of the rows that `weight_rows` and `x_rows` point to, and of their up halves.

    A PART of 0 is all.
    """
    total = tl.full((weight_rows.shape[0], x_rows.shape[0]), 0.0, tl.float32)
    up, earlier = total, total
    for start in range(begin, end, DEPTH):
        at = start + tl.arange(0, DEPTH)
        x = tl.load(x_rows[None, :] + inputs_at(weights, at, CODING)[:, None], live[None, :] & (at[:, None] < end), 0.0)
        total = tl.dot(weights_at(weight_rows, start, DEPTH, CODING), x, total, input_precision="ieee")
        if GATED:
            up = tl.dot(weights_at(weight_rows + up_offset, start, DEPTH, CODING), x, up, input_precision="ieee")
        if PART:  # noqa: SIM102
            if (start + DEPTH) % PART == 0:  # a loop for each part would empty the pipeline of loads between them
                earlier += total
                # Zeros. A constant would become a select outside the branch, on a product that is still in flight.
                total = tl.minimum(tl.abs(total), 0.0)
    if PART:
        total = earlier + total
    return total, up


@triton.jit
def finished(y, up, bias, column, outputs, GATE: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + column, column < outputs)[:, None]
    if GATE is not None:
        if bias is not None and GATE[4] != SQUARED_RELU:
            up += tl.load(bias + outputs + column, column < outputs)[:, None]
        y = activated(y, up, GATE)
    return y


def linear(
    on: Launcher,
    out: Tensor,
    x: Tensor,
    weight: Matrix,
    count: Tensor,
    bias: Tensor | None = None,
    add: bool = False,
    scale: float = 1.0,
    activation: Activation = SILU,
    delta: LowRank | None = None,
    tile: Tile | None = None,
) -> None:
    if (x.shape[1], out.shape[1]) != (weight.inputs, weight.outputs):
        raise ValueError(f"a matrix of shape {(weight.outputs, weight.inputs)} cannot map {x.shape} to {out.shape}")
    rows, (parts, length) = on.rows(out, x), sum_parts(weight)
    x, tile = rounded(on, x, weight, rows, count), tile or choose_tile(on, rows, weight, 1, parts, bool(delta))
    # Neighbours share weights, in the cache.
    grid = tiles(rows, tile.rows), tiles(weight.outputs, tile.columns), parts if tile.split else 1
    sums = arrivals = None
    if tile.split:
        room = power_of_two(grid[0] * grid[1])
        sums = on.scratch.take("sums", room, _MOST_PARTS * tile.rows * tile.columns, REAL)
        arrivals = on.scratch.take("arrivals", room, 1, INT)
    deltas = aside(on, x, delta, Keyed(delta.slots, count, rows)) if delta else (None, None)
    operands = *strided(out), *strided(x), *packed(weight), bias, count, sums, arrivals, *deltas
    gate = formula(activation) if weight.gated or not activation.gated else None
    shape = grid[2], length if parts > 1 else 0, scale, add, gate, weight.gated
    on.launch(_linear, grid, *operands, *shape, coding(weight), **tile.options())


@triton.jit
def _linear(
    out, out_stride, x, x_stride, weights, up_offset, stride, outputs, inputs, bias, count, sums, arrivals,
    deltas, keys, PROGRAMS: tl.constexpr, PART: tl.constexpr, SCALE: tl.constexpr, ADD: tl.constexpr,
    GATE: tl.constexpr, GATED: tl.constexpr, CODING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    first, end = tl.program_id(0) * ROWS, tl.load(count)
    if first >= end:
        return
    row, column = first + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, x_rows, weight_rows = row < end, x + row.to(tl.int64) * x_stride, weights + column.to(tl.int64) * stride
    if PROGRAMS == 1:
        y, up = product(x_rows, live, weights, weight_rows, up_offset, 0, inputs, PART, GATED, CODING, DEPTH)
    else:
        begin, tile = tl.program_id(2) * PART, tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        stop = tl.minimum(begin + PART, inputs)
        y, up = product(x_rows, live, weights, weight_rows, up_offset, begin, stop, 0, False, CODING, DEPTH)
        cell = sums + (tile * PROGRAMS * ROWS + tl.arange(0, ROWS)[None, :]) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        tl.store(cell + tl.program_id(2) * ROWS * COLUMNS, y, live[None, :])
        tl.debug_barrier()  # so that one thread's release covers the stores of all
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") != PROGRAMS - 1:
            return
        tl.store(arrivals + tile, 0)
        y = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
        for part in tl.static_range(PROGRAMS):
            y += tl.load(cell + part * ROWS * COLUMNS, live[None, :], 0.0, cache_modifier=".cg")
    y, up = with_delta(y, up, deltas, keys, row, live, column, outputs, GATED)
    y = finished(y, up, bias, column, outputs, GATE) * SCALE
    target = out + row.to(tl.int64)[None, :] * out_stride + column[:, None]
    inside = live[None, :] & (column < outputs)[:, None]
    if ADD:
        y += tl.load(target, inside)
    tl.store(target, y, inside)
