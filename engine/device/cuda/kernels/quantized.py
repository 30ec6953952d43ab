"""Quantized matrices. A kernel expands a tile of weights to the device's dtype, and multiplies it like any other.

Each row holds its codes, scales, zero points and factor. The order of the inputs, if there is one, is before the rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.device.buffers import Batch
from engine.device.cuda.kernels import rows
from engine.device.cuda.launcher import Launcher, strided, tiles
from engine.device.cuda.runtime import Runtime
from engine.device.interface import Matrix
from engine.device.quantized import Quantized
from engine.formats import GROUPS, Format

_ALIGNMENT = 64  # bytes; triton looks for 16 numbers of the dtype
_EMBED_ROWS = 16


class Coding(NamedTuple):
    """A format as kernels take it. Places are in bytes from a row's start."""

    bits: int
    is_integer: bool
    group: int
    scale_bytes: int
    scales_at: int
    zeros_at: int  # 0 if there are none
    factor_at: int
    order_bytes: int  # likewise


def _coding(format: Format, inputs: int) -> Coding:
    width = tiles(inputs, max(GROUPS)) * max(GROUPS)
    scales_at, groups = width * format.bits // 8, width // format.group
    zeros_at = scales_at + groups * format.scale_bytes
    factor_at = tiles(zeros_at + groups * format.zeros, 4) * 4
    places = scales_at, zeros_at * format.zeros, factor_at, 4 * width * format.ordered
    return Coding(format.bits, format.is_integer, format.group, format.scale_bytes, *places)


def coding(weight: Matrix) -> tuple[int, ...] | None:
    return tuple(_coding(weight.format, weight.inputs)) if weight.format else None


def pack(runtime: Runtime, dtype: torch.dtype, sources: list[Quantized], height: int, into: Matrix | None) -> Matrix:
    """Each of `sources` gets `height` rows. The data has the dtype that it expands to, which kernels go by."""
    format, order, (outputs, inputs) = sources[0].format, sources[0].order, sources[0].shape
    places = _coding(format, inputs)
    shape = len(sources), height, tiles(places.factor_at + 4, _ALIGNMENT) * _ALIGNMENT // dtype.itemsize
    before = places.order_bytes // dtype.itemsize
    size = before + shape[0] * shape[1] * shape[2]
    data = into.data if into else runtime.releasable("weights", (size,), dtype)[before:].view(shape)
    for part, source in zip(data.view(torch.uint8), sources, strict=True):
        for at, table in zip((0, places.scales_at, places.zeros_at, places.factor_at), source.tables, strict=True):
            if table.numel():
                runtime.fill(part[:outputs, at:].view(table.dtype)[:, : table.shape[1]], table)
    if order is not None:
        runtime.fill(data.as_strided((before,), (1,), data.storage_offset() - before).view(torch.int32)[:inputs], order)
    return Matrix(data, outputs, inputs, len(sources) > 1, format=format)


@triton.jit
def _part(base, at: tl.constexpr, DTYPE: tl.constexpr):
    return (base.to(tl.pointer_type(tl.uint8)) + at).to(tl.pointer_type(DTYPE))


@triton.jit
def inputs_at(weights, at, CODING: tl.constexpr):
    """The inputs that the stored columns `at` multiply."""
    if CODING is not None:  # noqa: SIM102
        if CODING[7] > 0:
            at = tl.load(_part(weights, -CODING[7], tl.int32) + at)
    return at


@triton.jit
def weights_at(weight_rows, start, DEPTH: tl.constexpr, CODING: tl.constexpr):
    """[rows, DEPTH], from the stored column `start` on."""
    if CODING is None:
        tile = tl.load(weight_rows[:, None] + (start + tl.arange(0, DEPTH))[None, :])
    else:
        tile = _expanded(weight_rows, start, DEPTH, CODING).to(weight_rows.dtype.element_ty)
    return tile


@triton.jit
def _expanded(weight_rows, start, DEPTH: tl.constexpr, CODING: tl.constexpr):
    """In float32, exactly as `Quantized.values` has them."""
    BITS: tl.constexpr = CODING[0]
    GROUP: tl.constexpr = CODING[2]
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    ROWS: tl.constexpr = weight_rows.shape[0]
    first = tl.multiple_of(start // (8 // BITS), DEPTH * BITS // 8)
    codes = tl.load(_part(weight_rows, 0, tl.uint8)[:, None] + (first + tl.arange(0, DEPTH * BITS // 8))[None, :])
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    codes = tl.reshape(codes, (ROWS, GROUPS, DEPTH // GROUPS)).to(tl.uint32)
    group = (start // GROUP + tl.arange(0, GROUPS))[None, :, None]
    if CODING[1]:
        zeros = 1 << BITS - 1
        if CODING[5] > 0:
            zeros = tl.load(_part(weight_rows, CODING[5], tl.uint8)[:, None, None] + group).to(tl.float32)
        numbers = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + zeros)  # a conversion is slower
    else:  # by way of float16, whose subnormals line up with theirs; cards before sm89 have no fp8
        sizes = (codes & 7) << 9 if BITS == 4 else (codes & 127) << 7
        halves = (codes >> BITS - 1 << 15 | sizes).to(tl.uint16).to(tl.float16, bitcast=True)
        numbers = halves.to(tl.float32) * (16384.0 if BITS == 4 else 256.0)
    if CODING[3] == 1:  # E4M3 with no sign, by the same way
        scales = tl.load(_part(weight_rows, CODING[4], tl.uint8)[:, None, None] + group).to(tl.uint32)
        scales = (scales << 7).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        scales = _part(weight_rows, CODING[4], tl.float32 if CODING[3] == 4 else tl.bfloat16)
        scales = tl.load(scales[:, None, None] + group)
    factors = tl.load(_part(weight_rows, CODING[6], tl.float32))
    return tl.reshape(numbers * scales.to(tl.float32), (ROWS, DEPTH)) * factors[:, None]


def embed(on: Launcher, out: Tensor, table: Matrix, batch: Batch) -> None:
    if not table.format:
        rows.embed(on, out, table, batch)
        return
    grid = tiles(on.rows(out, batch.token_ids), _EMBED_ROWS), tiles(table.inputs, max(GROUPS))
    operands = *strided(out), table.data, table.data.stride(1), batch.token_ids, batch.token_count, table.inputs
    on.launch(_embed, grid, *operands, coding(table), _EMBED_ROWS, max(GROUPS))


@triton.jit
def _embed(
    out, out_stride, table, stride, ids, count, width, CODING: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    row, start = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * DEPTH
    live, at = row < tl.load(count), start + tl.arange(0, DEPTH)
    values = weights_at(table + tl.load(ids + row, live, 0).to(tl.int64) * stride, start, DEPTH, CODING)
    target = out + row[:, None] * out_stride + inputs_at(table, at, CODING)[None, :]
    tl.store(target, values, live[:, None] & (at < width)[None, :])
