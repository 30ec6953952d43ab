"""Lays a quantized matrix out as native/kernels/panels.h has it, and an adapter's factors as low_rank.h does."""

import torch
from torch import Tensor

from engine.device.quantized import Quantized
from engine.formats import Format

_PANEL = 32  # columns; a gated panel has 16 gates and then their ups
_LINE = 64
_LEAST_FACTOR = 2.0**-55  # as in native/kernels/buffers.h


def groups_in(format: Format, inputs: int) -> int:
    return -(-inputs // format.group)


def panel_bytes(format: Format, inputs: int) -> int:
    column = int(groups_in(format, inputs) * format.group * format.number_bytes) + 4
    return -(-_PANEL * column // _LINE) * _LINE


def packed_bytes(format: Format, outputs: int, inputs: int, gated: bool) -> int:
    return -(-outputs // (_PANEL >> gated)) * panel_bytes(format, inputs) + 4 * inputs * format.ordered


def of_factors(a: Tensor, b: Tensor) -> Tensor:
    def by_pair(matrix: Tensor, width: int) -> Tensor:
        return matrix.view(torch.int32).unflatten(0, (-1, width)).mT.flatten()

    numbers = torch.cat([by_pair(a, _PANEL // 2), by_pair(b, _PANEL)]).view(torch.bfloat16)
    return numbers.masked_fill_(numbers.abs() < _LEAST_FACTOR, 0)


def write_rows(data: Tensor, sources: list[Quantized], first: int, count: int) -> None:
    """Of a matrix, or a gate and an up projection. `first` begins a panel."""
    format, inputs, width = sources[0].format, sources[0].inputs, _PANEL // len(sources)

    def by_panel(*tables: Tensor) -> Tensor:
        rows = (torch.cat([each, each.new_zeros(-len(each) % width, each.shape[1])]) for each in tables)
        return torch.cat([each.unflatten(0, (-1, width)) for each in rows], dim=1)

    codes, *others = map(by_panel, *(source[first : first + count].tables for source in sources))
    # A step of 8 integers has the first four in the low halves of each column's words, and the rest in the high.
    if format.bits == 4:
        steps = codes.view(torch.int32).transpose(1, 2)
    elif format.is_integer:
        steps = codes.view(torch.int16).unflatten(2, (-1, 2, 2)).permute(0, 2, 4, 1, 3)
    else:
        steps = codes.view(torch.int16).transpose(1, 2)
    size = panel_bytes(format, inputs)
    panels, at = data[first // width * size :][: len(codes) * size].view(-1, size), 0
    tables = [steps, *(each.transpose(1, 2) for each in others if each.numel())]
    if format.rounds_inputs:  # a group's codes, scales and zero points lie together
        groups = len(codes), groups_in(format, inputs), -1
        tables[:3] = [torch.cat([each.contiguous().view(torch.uint8).view(groups) for each in tables[:3]], dim=2)]
    for table in tables:
        end = at + table[0].nbytes
        panels[:, at:end].view(table.dtype).view(table.shape).copy_(table)
        at = end
    if first == 0 and sources[0].order is not None:
        data[-4 * inputs :].view(torch.int32).copy_(sources[0].order)
