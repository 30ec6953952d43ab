"""The decimal numerals within a range."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from engine.grammar.automaton import Automaton, explore

DIGITS = 20  # on each side of the point, so that a number cannot go on for ever


def inclusive(bound: float, exclusive: bool, inward: int, whole: bool) -> Fraction:
    """The outermost numeral that meets `bound` both as written and after a reader has rounded it to a double."""
    if whole:
        as_written, as_double = Fraction(str(bound)) * inward, Fraction(bound) * inward
        strictest = max(as_written, as_double)
        return Fraction(inward * (math.floor(strictest) + 1 if exclusive else math.ceil(strictest)))
    double = float(max(-1e308, min(bound, 1e308)))
    if exclusive or abs(double) >= 2**53:
        double = math.nextafter(double, inward * math.inf)
    return Fraction(str(double))


class _Read(NamedTuple):
    """A magnitude so far, and how its digits compare with those of each bound: -1, 0 or 1."""

    whole: int = 0  # digits before the point
    fraction: int | None = None  # digits after it
    versus: tuple[int, int] = (0, 0)
    zero: bool = False  # it began with 0


def magnitudes(low: Fraction, high: Fraction | None, whole: bool) -> Automaton:
    """Numerals from `low` to `high`, without sign or exponent. Neither bound is negative."""
    scale = 10**DIGITS
    least = math.ceil(low * scale)
    most = 10 ** (max(len(str(least)) + 1, 2 * DIGITS)) - 1 if high is None else math.floor(high * scale)
    bounds = [str(each).zfill(DIGITS + 1) for each in (least, most)]
    widths = [len(each) - DIGITS for each in bounds]

    def at_point(read: _Read) -> _Read:
        """With the whole part complete, its length decides before its digits do."""
        if read.fraction is not None:
            return read
        lower, upper = (_sign(read.whole - width) or each for width, each in zip(widths, read.versus, strict=True))
        return _Read(0, 0, (lower, upper))

    def with_digit(read: _Read, digit: int) -> _Read:
        places = [read.whole] * 2 if read.fraction is None else [width + read.fraction for width in widths]
        lower, upper = (
            1 if read.fraction is None and place >= width else so_far or _sign(digit - int(bound[place]))
            for so_far, bound, place, width in zip(read.versus, bounds, places, widths, strict=True)
        )
        if read.fraction is None:
            return _Read(read.whole + 1, None, (lower, upper), read.whole == digit == 0)
        return _Read(0, read.fraction + 1, (lower, upper))

    def steps(read: _Read) -> Iterable[tuple[int, int, _Read]]:
        if read.fraction is None and read.whole and not whole:
            yield ord("."), ord("."), at_point(read)
        if (read.whole < widths[1] and not read.zero) if read.fraction is None else read.fraction < DIGITS:
            yield from ((48 + digit, 48 + digit, with_digit(read, digit)) for digit in range(10))

    def accepts(read: _Read) -> bool:
        if not (read.whole or read.fraction):
            return False
        _, fraction, (lower, upper), _ = at_point(read)
        rest_of_low = bounds[0][widths[0] + (fraction or 0) :]
        return upper <= 0 and (lower > 0 or (lower == 0 and not rest_of_low.strip("0")))

    return explore(_Read(), steps, accepts)


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
