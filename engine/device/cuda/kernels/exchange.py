"""Collectives. A graph fixes their sizes, so they move the most that can be live."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.cuda.kernels.rows import own_tile, row_tiles
from engine.device.cuda.launcher import Launcher, strided
from engine.device.interface import Peers


def all_gather_columns(on: Launcher, peers: Peers, x: Tensor, edges: Sequence[int], count: Tensor) -> None:
    rows, width = on.rows(x), max(end - begin for begin, end in pairwise(edges))
    ranks, (grid, shape) = len(edges) - 1, row_tiles(rows, width)
    shares = on.scratch.take("shares", ranks, rows * width, x.dtype)
    operands = *strided(x), *strided(shares), width, on.scratch.table(*edges), count, peers.rank
    on.launch(_move_shares, (*grid, 1), *operands, SENDS=True, **shape)
    on.all_gather(peers, shares)
    on.launch(_move_shares, (*grid, ranks - 1), *operands, SENDS=False, **shape)


@triton.jit(do_not_specialize=["share_stride", "own"])
def _move_shares(
    x, x_stride, shares, share_stride, width, edges, count, own,
    SENDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copies our columns of `x` to our share, or the others' shares to `x`."""
    rank = own if SENDS else tl.program_id(2) + (tl.program_id(2) >= own).to(tl.int32)
    begin = tl.load(edges + rank)
    row, column, _, inside = own_tile(count, tl.load(edges + rank + 1) - begin, ROWS, COLUMNS)
    place, share = x + row * x_stride + begin + column, shares + rank.to(tl.int64) * share_stride + row * width + column
    if SENDS:
        tl.store(share, tl.load(place, inside), inside)
    else:
        tl.store(place, tl.load(share, inside), inside)


def all_gather_rows(on: Launcher, peers: Peers, x: Tensor, edges: Tensor, per_token: int = 1) -> None:
    """Any rank may have every row, so equal shares would take that many copies of `x`.

    Each rank clears the rows that are not its own instead, and all add up their bytes, which changes no bit.
    """
    rows = min(on.bound * per_token, len(x))
    grid, shape = row_tiles(rows, x.shape[1])
    on.launch(_clear_others, grid, x, rows, x.shape[1], edges, edges.stride(0), peers.rank, **shape)
    on.all_reduce(peers, x[:rows].view(-1).view(torch.uint8))


@triton.jit(do_not_specialize=["rows", "edge_stride", "own"])
def _clear_others(x, rows, width, edges, edge_stride, own, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    theirs = (row < tl.load(edges + own * edge_stride)) | (row >= tl.load(edges + (own + 1) * edge_stride))
    tl.store(x + row * width + column, 0.0, theirs & (row < rows) & (column < width))
