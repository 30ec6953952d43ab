"""Elementary functions whose bits are the same on every host, unlike those of libm, numpy and torch.

They use only decimal arithmetic, which is software, and IEEE operations that are exactly rounded.
"""

from decimal import Context, Decimal, localcontext
from functools import cache

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

_DIGITS = Context(prec=40)
_PI = Decimal("3.141592653589793238462643383279502884197")
_SECTORS = 1024  # of a turn; a power of two
_TERMS = 20  # of Taylor's series, for one sector's angle


def log(x: float) -> float:
    return float(_DIGITS.ln(Decimal(x)))


def power(base: float, exponent: float) -> float:
    return float(_DIGITS.power(Decimal(base), Decimal(exponent)))


def cos_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Within 1e-15 for angles below a million. Each is the nearest sector's, turned by the small rest."""
    cosines, sines, width, width_error = _sectors()
    sector = np.rint(angles * (1 / (width + width_error)))
    rest = angles - sector * width - sector * width_error
    square = rest * rest
    cos_rest = 1 + square * (square * (1 / 24) - 1 / 2)
    sin_rest = rest * (1 + square * (square * (1 / 120) - 1 / 6))
    index = sector.astype(np.int64) & (_SECTORS - 1)
    cos, sin = cosines[index], sines[index]
    return cos * cos_rest - sin * sin_rest, sin * cos_rest + cos * sin_rest


@cache
def _sectors() -> tuple[Doubles, Doubles, float, float]:
    """The cosine and sine where each begins, and their width in two parts, of which the first multiplies exactly."""
    with localcontext(_DIGITS):
        width, terms = 2 * _PI / _SECTORS, [Decimal(1)]
        for order in range(1, _TERMS):
            terms.append(terms[-1] * width / order)
        cos, sin = sum(terms[0::4]) - sum(terms[2::4]), sum(terms[1::4]) - sum(terms[3::4])
        points = [(Decimal(1), Decimal(0))]
        for _ in range(_SECTORS - 1):
            x, y = points[-1]
            points.append((x * cos - y * sin, y * cos + x * sin))
        short = float(np.float32(float(width)))
        cosines, sines = (np.array([float(each) for each in column]) for column in zip(*points, strict=True))
        return cosines, sines, short, float(width - Decimal(short))
