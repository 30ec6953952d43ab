"""Seeded damage to what a reader is given. The reader must give a value or its own error, and soon."""

import math
import random
from collections import Counter

ODD = [None, True, False, 0, 1, -1, 2, 3, 7, 10**9, 2**31, 2**64, 10**400, 0.5, -0.5, 1e-300, 1e30, 1e308]
ODD += [math.inf, math.nan, "", "x", "8", "(", "\ud800", [], [0], [[]], [-1, 10**9], ["x"], [None], {}, {"x": {}}]
_GONE = object()


def paths_in(value):
    """To everything inside it, through at most four items of each list."""
    is_list = isinstance(value, list | tuple)
    for key, each in value.items() if isinstance(value, dict) else enumerate(value[:4]) if is_list else ():
        yield (key,)
        yield from ((key, *path) for path in paths_in(each))


def with_value(value, path, new):
    if not path:
        return new
    copy = dict(value) if isinstance(value, dict) else list(value)
    copy[path[0]] = with_value(value[path[0]] if path[1:] else None, path[1:], new)
    if copy[path[0]] is _GONE:
        del copy[path[0]]
    return copy


def mutated(value, rng, keys=(), odd=ODD):
    """With one or two parts replaced or removed. It may also gain some of `keys`."""
    for _ in range(rng.choice((1, 1, 2))):
        paths = [*paths_in(value), *((key,) for key in keys)]
        value = with_value(value, rng.choice(paths), rng.choice([*odd, _GONE])) if paths else value
    return value


def damaged(data, rng, within=None):
    """With a byte changed, lost or added among the first `within`, or cut short."""
    at, byte = rng.randrange(within or len(data)), bytes([rng.choice([rng.randrange(256), *b"0123456789-"])])
    before, after = data[:at], data[at + 1 :]
    return rng.choice([before + byte + after] * 3 + [before + after, before + byte + data[at:], before])


def assert_read_or_refused(trial, error, times):
    """`trial` takes a generator, whose seed a failure names. Some trials must pass, and some fail with one line."""
    outcomes = Counter()
    for seed in range(times):
        try:
            trial(random.Random(seed))
            outcomes["read"] += 1
        except error as refusal:
            assert 0 < len(str(refusal)) < 2000 and "\n" not in str(refusal), seed
            outcomes["refused"] += 1
        except BaseException as other:
            other.add_note(f"with the seed {seed}")
            raise
    assert outcomes["read"] and outcomes["refused"], outcomes
