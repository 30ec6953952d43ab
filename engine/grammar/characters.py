"""Sets of characters, as sorted inclusive ranges of code points."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)  # no UTF-8 text holds one


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    taken = union([(-1, -1), *ranges, _SURROGATES, (LAST + 1, LAST + 1)])
    return tuple((taken[index][1] + 1, taken[index + 1][0] - 1) for index in range(len(taken) - 1))


def without(ranges: Iterable[tuple[int, int]], others: Ranges) -> Ranges:
    return complement([*complement(ranges), *others])


def spelled(characters: str) -> Ranges:
    return union((code, code) for code in map(ord, characters))


def holds(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


ANY = complement(())
