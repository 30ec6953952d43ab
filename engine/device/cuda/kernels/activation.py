"""Functions of one number at a time. Each keeps NaN."""

import math

import triton
import triton.language as tl
from torch import Tensor

from engine.activation import Activation, Curve
from engine.device.cuda.kernels.rows import own_tile, row_tiles
from engine.device.cuda.launcher import Launcher, strided

_SIGMOID, SQUARED_RELU = tl.constexpr(Curve.SIGMOID.value), tl.constexpr(Curve.SQUARED_RELU.value)


def formula(activation: Activation) -> tuple[float, float, float, float, int]:
    """An activation as kernels take it, which are compiled for it. A limit of 0 is none."""
    limit = activation.limit if activation.limit < math.inf else 0
    return activation.slope, activation.cubic, limit, activation.shift, activation.curve.value


@triton.jit
def activated(gate, up, FORMULA: tl.constexpr):
    if FORMULA[2] != 0:
        gate = tl.where(gate > FORMULA[2], FORMULA[2], gate)
        up = tl.clamp(up, -FORMULA[2], FORMULA[2], tl.PropagateNan.ALL)
    if FORMULA[3] != 0:
        up += FORMULA[3]
    inner = gate * (FORMULA[0] + FORMULA[1] * gate * gate) if FORMULA[1] != 0 else gate * FORMULA[0]
    if FORMULA[4] == SQUARED_RELU:
        y = tl.where(gate < 0, 0.0, gate * gate)
    else:
        y = (1.0 if FORMULA[4] == _SIGMOID else gate) / (1 + tl.exp(-inner)) * up
    return y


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
    grid, shape = row_tiles(on.rows(out, x), out.shape[1])
    factor = strided(by) if isinstance(by, Tensor) and by.dim() == 2 else (by, None)
    options = isinstance(by, Tensor), x.shape[1] == 1, activation and formula(activation), soft_cap, add
    on.launch(_multiply, grid, *strided(out), *strided(x), *factor, count, out.shape[1], *options, **shape)


@triton.jit
def _multiply(
    out, out_stride, x, x_stride, by, by_stride, count, width, LOADS: tl.constexpr, NARROW: tl.constexpr,
    FORMULA: tl.constexpr, CAP: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, live, inside = own_tile(count, width, ROWS, COLUMNS)
    y = (tl.load(x + row * x_stride, live) if NARROW else tl.load(x + row * x_stride + column, inside)).to(tl.float32)
    target = out + row * out_stride + column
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
