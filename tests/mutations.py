"""Seeded damage to valid inputs, which reaches further into a parser than random ones do."""

import copy
import os
import random

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))  # a longer run tries so many times the inputs


def rounds(count, name=""):
    """Each has its own generator, so a longer run begins with the same cases."""
    return (random.Random(f"{name} {index}") for index in range(count * SCALE))


def damaged(rng, text, noise):
    """With a piece of noise put in, or a part of it dropped or repeated."""
    start = rng.randint(0, len(text))
    end = start + rng.choice([0, 0, 1, 2, rng.randint(0, 40)])
    return text[:start] + rng.choice([rng.choice(noise)] * 4 + [text[:0], text[start:end] * 2]) + text[end:]


def cut_up(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


JUNK = [None, True, False, 0, 1, 2, -1, 0.5, 10**6, 10**30, 1e308, 5e-324, "", "a", "\0", "é\n", '"', "#", "{", "%s{}"]
JUNK += [[], {}, [[]], [{}], [None], ["a", "a"], {"": {}}, {"a": "b"}, {"a": ["b"]}]


def mutated(rng, value, keys=(), junk=()):
    """A copy of some JSON, in which one member is dropped, added or replaced: by junk, or by another of its parts."""
    containers = [value := copy.deepcopy(value)]
    for each in containers:  # it grows
        containers += [it for it in (each.values() if isinstance(each, dict) else each) if isinstance(it, dict | list)]
    parent, other = rng.choice(containers), rng.choice(containers)
    parts = list(other.values() if isinstance(other, dict) else other)
    new = copy.deepcopy(rng.choice(rng.choice([JUNK, junk or JUNK, [other, *parts]])))
    places = list(parent if isinstance(parent, dict) else range(len(parent)))
    if places and rng.random() < 0.2:
        del parent[rng.choice(places)]
    elif places and rng.random() < 0.5:
        parent[rng.choice(places)] = new
    elif isinstance(parent, dict):
        parent[rng.choice([*keys, "a"])] = new
    else:
        parent.insert(rng.randint(0, len(parent)), new)
    return value
