"""Kernels that copy or scale each row alone."""

import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import Batch
from engine.device.cuda.launcher import Launcher, power_of_two, strided, tiles
from engine.device.interface import Matrix

_TILE = 2048  # numbers for each program


def row_tiles(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid over a matrix, and the shape of its tiles."""
    columns = min(max(power_of_two(width), 32), _TILE // 2)
    return (tiles(rows, _TILE // columns), tiles(width, columns)), {"ROWS": _TILE // columns, "COLUMNS": columns}


@triton.jit
def own_tile(count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns, which of the rows are live, and which of the numbers."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < tl.load(count)
    return row, column, live, live & (column < width)


def embed(on: Launcher, out: Tensor, table: Matrix, batch: Batch) -> None:
    gather(on, out, table.data[0, :, : table.inputs], batch.token_ids, batch.token_count)


def gather(on: Launcher, out: Tensor, x: Tensor, index: Tensor | None, count: Tensor) -> None:
    grid, shape = row_tiles(on.rows(out, x if index is None else index), x.shape[1])
    on.launch(_gather, grid, *strided(out), *strided(x), index, count, x.shape[1], **shape)


@triton.jit
def _gather(out, out_stride, x, x_stride, index, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live, inside = own_tile(count, width, ROWS, COLUMNS)
    source = row
    if index is not None:
        source = tl.load(index + row, live, 0).to(tl.int64)
    tl.store(out + row * out_stride + column, tl.load(x + source * x_stride + column, inside), inside)


def scatter(on: Launcher, out: Tensor, x: Tensor, index: Tensor, count: Tensor) -> None:
    grid, shape = row_tiles(on.rows(x, index), x.shape[1])
    on.launch(_scatter, grid, *strided(out), *strided(x), index, count, x.shape[1], **shape)


@triton.jit
def _scatter(out, out_stride, x, x_stride, index, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, live, inside = own_tile(count, width, ROWS, COLUMNS)
    target, end = tl.load(index + row, live, 0), tl.load(count)
    for start in range(tl.program_id(0) * ROWS, end, COLUMNS):  # a row gives way to a later one with its target
        other = start + tl.arange(0, COLUMNS)[None, :]
        replaces = (tl.load(index + other, other < end, -1) == target) & (other > row)
        inside &= tl.max(replaces.to(tl.int32), 1, keep_dims=True) == 0
    tl.store(out + target.to(tl.int64) * out_stride + column, tl.load(x + row * x_stride + column, inside), inside)


def spread(on: Launcher, out: Tensor, x: Tensor, columns: Tensor, count: Tensor) -> None:
    grid, shape = row_tiles(on.rows(out, x), x.shape[1])
    on.launch(_spread, grid, *strided(out), *strided(x), columns, count, x.shape[1], **shape)


@triton.jit
def _spread(out, out_stride, x, x_stride, columns, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, _, inside = own_tile(count, width, ROWS, COLUMNS)
    target = tl.load(columns + column, column < width, 0)
    tl.store(out + row * out_stride + target, tl.load(x + row * x_stride + column, inside), inside)


def store_hidden(on: Launcher, slots: Tensor, x: Tensor, batch: Batch) -> None:
    _launch_hidden(on, x, slots, batch, stores=True)


def load_previous_hidden(on: Launcher, out: Tensor, slots: Tensor, batch: Batch) -> None:
    _launch_hidden(on, out, slots, batch, stores=False)


def _launch_hidden(on: Launcher, x: Tensor, slots: Tensor, batch: Batch, stores: bool) -> None:
    grid, shape = row_tiles(on.rows(x, batch.positions), x.shape[1])
    tokens = batch.token_rows, batch.positions, batch.token_count
    pages = *strided(slots), *strided(batch.rows.pages)
    on.launch(_hidden, grid, *strided(x), *pages, *tokens, x.shape[1], batch.rows.page_size, stores, **shape)


@triton.jit
def _hidden(
    x, x_stride, slots, page_stride, tables, table_stride, token_rows, positions, count, width,
    PAGE: tl.constexpr, STORES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, column, live, inside = own_tile(count, width, ROWS, COLUMNS)
    position = tl.load(positions + token, live, 0) - (0 if STORES else 1)
    row = tl.load(token_rows + token, live, 0).to(tl.int64)
    page = tl.load(tables + row * table_stride + position // PAGE, live & (position >= 0), 0).to(tl.int64)
    slot, vector = slots + page * page_stride + position % PAGE * width + column, x + token * x_stride + column
    if STORES:
        tl.store(slot, tl.load(vector, inside), inside)
    else:
        tl.store(vector, tl.load(slot, inside & (position >= 0), 0.0), inside)


def rms_norm(
    on: Launcher, out: Tensor, x: Tensor, weight: Tensor, eps: float, count: Tensor, add: bool = False
) -> None:
    columns = max(power_of_two(x.shape[1]), 32)
    rows = max(_TILE // columns, 1)
    grid, operands = (tiles(on.rows(out, x), rows), 1), (*strided(out), *strided(x), weight, eps)
    on.launch(_rms_norm, grid, *operands, count, x.shape[1], add, rows, columns, num_warps=8)


@triton.jit
def _rms_norm(
    out, out_stride, x, x_stride, weight, eps, count, width,
    ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = own_tile(count, width, ROWS, COLUMNS)
    values = tl.load(x + row * x_stride + column, inside, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
    y, target = values * scale * tl.load(weight + column, column < width), out + row * out_stride + column
    if ADD:
        y += tl.load(target, inside)
    tl.debug_barrier()
    tl.store(target, y, inside)
