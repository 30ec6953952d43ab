"""Functions of one number at a time. Each keeps NaN."""

import math

import triton
import triton.language as tl
from torch import Tensor

from engine.activation import Activation
from engine.device.cuda.kernels.rows import own_tile, row_tiles
from engine.device.cuda.launcher import Launcher, strided


def formula(activation: Activation) -> tuple[float, float, float, float]:
    """An activation as kernels take it, which are compiled for it. A limit of 0 is none."""
    return activation.slope, activation.cubic, activation.limit if activation.limit < math.inf else 0, activation.shift


@triton.jit
def activated(gate, up, FORMULA: tl.constexpr):
    if FORMULA[2] != 0:
        gate = tl.where(gate > FORMULA[2], FORMULA[2], gate)
        up = tl.clamp(up, -FORMULA[2], FORMULA[2], tl.PropagateNan.ALL)
    if FORMULA[3] != 0:
        up += FORMULA[3]
    inner = gate * (FORMULA[0] + FORMULA[1] * gate * gate) if FORMULA[1] != 0 else gate * FORMULA[0]
    return gate / (1 + tl.exp(-inner)) * up


@triton.jit
def tanh(x):
    """Near 0 the exponential would lose the leading digits, so there it is Lambert's continued fraction."""
    square, decay, near = x * x, tl.exp(tl.abs(x) * -2), tl.abs(x) < 0.75
    above = tl.where(near, x * (945 + square * (105 + square)), tl.where(x < 0, decay - 1, 1 - decay))
    return above / tl.where(near, 945 + square * (420 + 15 * square), 1 + decay)


def multiply(
    on: Launcher,
    out: Tensor,
    x: Tensor,
    by: Tensor | float,
    count: Tensor,
    activation: Activation | None = None,
    soft_cap: float = 0.0,
    add: bool = False,
) -> None:
    grid, shape = row_tiles(on.rows(out, x), x.shape[1])
    factor = strided(by) if isinstance(by, Tensor) and by.dim() == 2 else (by, None)
    options = isinstance(by, Tensor), activation and formula(activation), soft_cap, add
    on.launch(_multiply, grid, *strided(out), *strided(x), *factor, count, x.shape[1], *options, **shape)


@triton.jit
def _multiply(
    out, out_stride, x, x_stride, by, by_stride, count, width, LOADS: tl.constexpr, FORMULA: tl.constexpr,
    CAP: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, _, inside = own_tile(count, width, ROWS, COLUMNS)
    y, target = tl.load(x + row * x_stride + column, inside).to(tl.float32), out + row * out_stride + column
    if by_stride is not None:
        factor = tl.load(by + row * by_stride + column, inside).to(tl.float32)
    elif LOADS:
        factor = tl.load(by)
    else:
        factor = by
    y = y * factor if FORMULA is None else activated(y, tl.zeros_like(y) + factor, FORMULA)
    if CAP > 0:
        y = CAP * tanh(y / CAP)
    if ADD:
        y += tl.load(target, inside)
    tl.debug_barrier()
    tl.store(target, y, inside)
