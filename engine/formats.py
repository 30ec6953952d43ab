"""The formats of quantized matrices. Every published layout maps onto one of them without changing a value."""

from dataclasses import dataclass, replace
from typing import Literal

Codes = Literal["int4", "int8", "fp4", "fp8"]  # the floats are E2M1 and E4M3

GROUPS = 128, 64, 32, 16


@dataclass(frozen=True)
class Format:
    """A weight is (its code's value - its group's zero point) * its group's scale * its row's factor."""

    codes: Codes
    group: int  # neighbouring inputs in a row, one of GROUPS
    wide: bool = False  # scales are float32, not bfloat16
    zeros: bool = False  # without them, the zero point of integers is the middle of their range
    ordered: bool = False  # the inputs are stored in an order of the matrix's own
    rounds_inputs: bool = False  # to int8, except on cuda. Only for the int4 of `--quantization`.
    narrow: bool = False  # scales are E4M3, and not negative. Only for fp4.

    @property
    def bits(self) -> int:
        return int(self.codes[-1])

    @property
    def is_integer(self) -> bool:
        return self.codes.startswith("int")

    @property
    def middle(self) -> int:
        return self.is_integer << self.bits - 1

    @property
    def scale_bytes(self) -> int:
        return 4 if self.wide else 1 if self.narrow else 2

    @property
    def number_bytes(self) -> float:
        return self.bits / 8 + (self.scale_bytes + self.zeros) / self.group

    def __str__(self) -> str:
        extras = ", float32 scales" * self.wide + ", zero points" * self.zeros + ", act-order" * self.ordered
        extras += ", int8 inputs" * self.rounds_inputs + ", E4M3 scales" * self.narrow
        return f"{self.codes} (groups of {self.group}{extras})"


_ROUNDED = {
    "int4": Format("int4", 32, zeros=True, rounds_inputs=True),
    "int8": Format("int8", 32),
    "fp8": Format("fp8", 128),
}


def rounded_format(quantization: str, inputs: int, is_sensitive: bool) -> Format:
    """What `--quantization` makes of a matrix."""
    chosen = _ROUNDED["int8" if is_sensitive else quantization]
    return replace(chosen, group=fitting_group(chosen.group, inputs))


def fitting_group(block: int, inputs: int) -> int:
    """For scales that each cover `block` inputs, or all if it is 0. It avoids padding, unless groups would be tiny."""
    dividing = [group for group in GROUPS if block % group == 0]
    return next((group for group in dividing if group >= 32 and inputs % group == 0), dividing[0] if block else 32)
