"""Mamba-2's keys, which each family spells in its own way."""

import math
from dataclasses import replace

from engine.families.keys import Keys
from engine.parts.part import Norm
from engine.parts.recurrence import Mamba2


def mamba2(keys: Keys, prefix: str, before: Norm, heads_key: str, groups_key: str, *sizes: int) -> Mamba2:
    """`sizes` are a state's rows, a head's columns, and the convolution's taps."""
    heads, groups, (rows, columns, taps) = keys.size(heads_key), keys.size(groups_key), sizes
    if heads % groups:
        keys.needs(heads_key, f"a multiple of {groups_key} ({groups})")
    after = Norm(f"{prefix}norm.weight", heads * columns, before.eps)
    part = Mamba2(prefix, before.size, heads, groups, rows, columns, taps, before, after)
    limits = keys.get("time_step_limit", [0, math.inf])
    # transformers writes infinity as an object, since JSON has none.
    limits = (
        [math.inf if each == {"__float__": "Infinity"} else each for each in limits] if type(limits) is list else []
    )
    if len(limits) != 2 or not all(type(each) in (int, float) for each in limits) or not 0 <= limits[0] <= limits[1]:
        keys.needs("time_step_limit", "the least and the largest step")
    return replace(part, least_step=float(limits[0]), most_step=float(limits[1]))
