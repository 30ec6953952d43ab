"""How a gate and an up projection make one number. Specs state it and devices compute it, so it needs no torch."""

import math
from dataclasses import dataclass
from enum import IntEnum


class Curve(IntEnum):
    SWISH = 0
    SIGMOID = 1  # sigmoid(g) * u
    SQUARED_RELU = 2  # max(g, 0)^2, of a matrix that has no up projection


@dataclass(frozen=True)
class Activation:
    """g * sigmoid(slope * g + cubic * g^3) * (u + shift), for a gate g and an up projection u.

    First g is clamped to at most `limit`, and u to within `limit` of 0. Another `curve` replaces all that.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    curve: Curve = Curve.SWISH

    @property
    def gated(self) -> bool:
        return self.curve != Curve.SQUARED_RELU


SILU = Activation()
SIGMOID, SQUARED_RELU = Activation(curve=Curve.SIGMOID), Activation(curve=Curve.SQUARED_RELU)
_GELU_SLOPE = math.sqrt(8 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z)
GELU_TANH = Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)
