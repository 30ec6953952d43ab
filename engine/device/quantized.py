"""A quantized matrix on the host, on its way to a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from engine.formats import Format

FP4_SIZES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # by a code's low three bits; the fourth is the sign
SCALE_DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32}  # by `Format.scale_bytes`


@dataclass(frozen=True)
class Quantized:
    format: Format
    inputs: int
    codes: Tensor  # bytes, [outputs, whole groups]; of two codes in one, the earlier is the low half
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # bytes, [outputs, groups], or with no columns if the format has none
    factors: Tensor  # float32, [outputs, 1]
    order: Tensor | None = None  # int32: the input that each column of codes multiplies

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def tables(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Those with a row for each output."""
        return self.codes, self.scales, self.zeros, self.factors

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.map(lambda table: table[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        codes, scales, zeros, factors = map(change, self.tables)
        return type(self)(self.format, self.inputs, codes, scales, zeros, factors, self.order)

    def values(self) -> Tensor:
        """In float32. This defines the formats."""
        format = self.format
        codes = nibbles(self.codes) if format.bits == 4 else self.codes
        if format.codes == "fp4":
            numbers = torch.tensor([*FP4_SIZES, *(-size for size in FP4_SIZES)])[codes.int()]
        else:
            numbers = (codes if format.is_integer else codes.view(torch.float8_e4m3fn)).float()
        groups = numbers.unflatten(1, (-1, format.group))
        groups.sub_(self.zeros[..., None] if format.zeros else format.middle).mul_(self.scales[..., None].float())
        values = numbers.mul_(self.factors)[:, : self.inputs]
        return values.contiguous() if self.order is None else values[:, self.order.argsort()]


Source = Tensor | Quantized  # of a matrix


def joined(parts: Sequence[Quantized], stack: Callable[[list[Tensor]], Tensor]) -> Quantized:
    """Each below the one before. They have one format and one order."""
    codes, scales, zeros, factors = (stack([*each]) for each in zip(*(part.tables for part in parts), strict=True))
    return Quantized(parts[0].format, parts[0].inputs, codes, scales, zeros, factors, parts[0].order)


def format_of(source: Source) -> Format | None:
    return source.format if isinstance(source, Quantized) else None


def floats(source: Source) -> Tensor:
    return source.values() if isinstance(source, Quantized) else source


def nibbles(pairs: Tensor) -> Tensor:
    """A byte for each half of a byte."""
    wide = pairs.to(torch.int16, memory_format=torch.contiguous_format)
    return ((wide | wide << 4) & 0x0F0F).view(torch.uint8)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    wide = codes.contiguous().view(torch.int16)
    return (wide | wide >> 4).to(torch.uint8)
