"""Rounds a matrix to a quantized format. Every step is exactly rounded, so all hosts get the same codes."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch
from torch import Tensor

from engine.device.memory import lazy_zeros
from engine.device.quantized import FP4_SIZES, SCALE_DTYPES, Quantized, paired
from engine.formats import Format
from engine.machine.cores import usable_cores

_AT_ONCE = 1 << 17  # numbers, which stay in a core's cache
_LARGEST = {"int8": 127, "fp8": 448, "fp4": FP4_SIZES[-1]}
_FP4_EDGES = torch.tensor([(below + above) / 2 for below, above in pairwise(FP4_SIZES)])


def rounded(matrix: Tensor, format: Format, order: Tensor | None = None) -> Quantized:
    """An `order` is for an ordered format. Without one, the inputs stay as they are."""
    outputs, inputs = matrix.shape
    groups, step = -(-inputs // format.group), max(1, _AT_ONCE // inputs)
    result = Quantized(
        format,
        inputs,
        codes=lazy_zeros((outputs, groups * format.group * format.bits // 8), torch.uint8),
        scales=lazy_zeros((outputs, groups), SCALE_DTYPES[format.scale_bytes]),
        zeros=lazy_zeros((outputs, groups * format.zeros), torch.uint8),
        factors=torch.ones(outputs, 1),
        order=torch.arange(inputs, dtype=torch.int32) if format.ordered and order is None else order,
    )

    def round_rows(first: int) -> None:
        rows, into = matrix[first : first + step].float(), result[first : first + step]
        rows = rows if order is None else rows[:, order]
        rows = torch.nn.functional.pad(rows, (0, -inputs % format.group)) if inputs % format.group else rows
        if format.narrow:  # such scales have little range, so the row's factor takes its largest to their top
            largest = rows.abs().amax(1, keepdim=True)
            into.factors.copy_(_up_to_bfloat16(largest / (_LARGEST["fp4"] * _LARGEST["fp8"])))
            rows = rows * _inverse(into.factors)
        codes, scales, zeros = _round_groups(rows.unflatten(1, (groups, format.group)), format)
        into.codes.copy_(paired(codes.flatten(1)) if format.bits == 4 else codes.flatten(1))
        into.scales.copy_(scales[..., 0])
        if zeros is not None:
            into.zeros.copy_(zeros[..., 0])

    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(round_rows, range(0, outputs, step)))
    return result


def _round_groups(groups: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor | None]:
    """Their codes, a byte each, with their scales and zero points."""
    top = 2**format.bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    if format.zeros:
        scales = _up_to_bfloat16((high - low) / top)
        zeros = (-low * _inverse(scales)).round_()
    elif format.codes == "int4":  # the weight furthest from zero gets the code that has no opposite
        scales, zeros = _up_to_bfloat16(torch.where(high > -low, high, low) / -format.middle), None
    else:
        round_up = _up_to_e4m3 if format.narrow else _up_to_bfloat16
        scales, zeros = round_up(torch.maximum(high, -low) / _LARGEST[format.codes]), None
    steps = groups * _inverse(scales)
    if format.codes == "fp8":
        return steps.to(torch.float8_e4m3fn).view(torch.uint8), scales, None
    if format.codes == "fp4":
        return (torch.bucketize(steps.abs(), _FP4_EDGES) + 8 * (steps < 0)).to(torch.uint8), scales, None
    codes = steps.round().add_(format.middle if zeros is None else zeros).clamp_(0, top)
    return codes.to(torch.int16).to(torch.uint8), scales, zeros


def _up_to_bfloat16(scales: Tensor) -> Tensor:
    """Away from zero, so that no weight is clipped for it."""
    return (scales.view(torch.int32) + 0xFFFF & -0x10000).view(torch.float32)


def _up_to_e4m3(scales: Tensor) -> Tensor:
    scales = scales.abs().clamp(max=_LARGEST["fp8"])  # -0 has a code of its own
    nearest = scales.to(torch.float8_e4m3fn)
    return (nearest.view(torch.uint8) + (nearest.float() < scales)).view(nearest.dtype).float()


def _inverse(scales: Tensor) -> Tensor:
    """Those too small to invert give 0."""
    return torch.where(scales.abs() > 1e-30, torch.ones_like(scales) / scales, 0)
