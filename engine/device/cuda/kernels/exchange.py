"""Collectives. A graph fixes their sizes, so each rank sends a share with room for the most that can be live."""

from collections.abc import Sequence
from itertools import pairwise

import triton
import triton.language as tl
from torch import Tensor

from engine.device.cuda.kernels.rows import row_tiles
from engine.device.cuda.launcher import Launcher, strided
from engine.device.interface import Peers


def all_gather_columns(on: Launcher, peers: Peers, x: Tensor, edges: Sequence[int], count: Tensor) -> None:
    widest = max(end - begin for begin, end in pairwise(edges))
    _all_gather(on, peers, x, on.scratch.table(*edges), count, on.rows(x), widest)


def all_gather_rows(on: Launcher, peers: Peers, x: Tensor, edges: Tensor, per_token: int = 1) -> None:
    _all_gather(on, peers, x, edges, None, min(on.bound * per_token, len(x)), x.shape[1])


def _all_gather(
    on: Launcher, peers: Peers, x: Tensor, edges: Tensor, count: Tensor | None, rows: int, width: int
) -> None:
    ranks, (grid, shape) = len(edges) - 1, row_tiles(rows, width)
    shares = on.scratch.take("shares", ranks, rows * width, x.dtype)
    operands = *strided(x), *strided(shares), width, edges, edges.stride(0), count, peers.rank
    on.launch(_move_shares, (*grid, 1), *operands, SENDS=True, **shape)
    on.all_gather(peers, shares)
    on.launch(_move_shares, (*grid, ranks - 1), *operands, SENDS=False, **shape)


@triton.jit(do_not_specialize=["share_stride", "edge_stride", "own"])
def _move_shares(
    x, x_stride, shares, share_stride, width, edges, edge_stride, count, own,
    SENDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copies our part of `x` to its share, or the others' shares to `x`. Without a count, the edges are of rows."""
    rank = own if SENDS else tl.program_id(2) + (tl.program_id(2) >= own).to(tl.int32)
    begin, end = tl.load(edges + rank * edge_stride), tl.load(edges + (rank + 1) * edge_stride)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if count is None:
        place, inside = x + (begin + row) * x_stride + column, (row < end - begin) & (column < width)
    else:
        place, inside = x + row * x_stride + begin + column, (row < tl.load(count)) & (column < end - begin)
    share = shares + rank.to(tl.int64) * share_stride + row * width + column
    if SENDS:
        tl.store(share, tl.load(place, inside), inside)
    else:
        tl.store(place, tl.load(share, inside), inside)
