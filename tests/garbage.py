"""Input for parsers: frames that no link should take for a message, damaged bytes, and well-typed absurd values."""

import random
from math import inf, nan

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from disagg import wire

_INTS = -(2**63), -(2**31) - 1, -1, 0, 1, 2, 7, 1000, 2**31 - 1, 2**31, 2**32, 2**53, 2**63 - 1, 2**63, 2**64 - 1
_FLOATS = nan, inf, -inf, -1.0, 0.0, 5e-324, 0.5, 1e308
_TEXTS = (
    "",
    " ",
    "\0",
    "0",
    "../x",
    "%s{}",
    "é€😀",
    "x" * 5000,
    "tcp://",
    "0" * 32,
    "memory check::1",
)  # none has a host


def malformed_frames():
    version, generator = bytes([wire.PROTOCOL_VERSION]), random.Random(0)
    wrong_shapes = [
        5,
        {"type": "Unknown"},
        *({"type": kind} for kind in ("Report", "Submit", "Fetch", "Pages", "Ring")),
    ]
    return [
        b"",
        version,
        b"\xf0 another protocol",
        wire.encode(wire.Abort("cut short"))[:-3],
        version + b"\x81\xa1a" + b"\x91" * 100_000,  # nested deeper than any stack
        version + b"\xdd\xff\xff\xff\xff",  # a list of four billion items, it says
        *(version + msgspec.msgpack.encode(each) for each in wrong_shapes),
        *(version + generator.randbytes(size) for size in (1, 10, 1000, 100_000)),
    ]


def damaged(data, rng):
    """Mostly by one bit or byte, which often leaves it well formed."""
    at = rng.randrange(len(data))
    end = min(len(data), at + rng.choice((1, 2, 8, 40)))
    head, byte, tail = data[:at], data[at], data[at + 1 :]
    return rng.choice(
        [head + bytes([byte ^ 1 << rng.randrange(8)]) + tail] * 5
        + [head + rng.randbytes(1) + tail, head + rng.randbytes(end - at) + data[end:], rng.randbytes(end)]
        + [head, head + data[end:], data[:end] + data[at:], head + bytes(end - at) + data[end:]]
    )


def absurd(info, rng, depth=0):
    """A value of that `msgspec.inspect` type, whatever its constraints."""
    match info:
        case inspect.Metadata():
            return absurd(info.type, rng, depth)
        case inspect.UnionType():
            return absurd(rng.choice(info.types), rng, depth)
        case inspect.StructType():
            fields = [each for each in info.fields if each.required or (depth < 4 and rng.random() < 0.3)]
            return info.cls(**{each.name: absurd(each.type, rng, depth + 1) for each in fields})
        case inspect.ListType() | inspect.VarTupleType():
            return [absurd(info.item_type, rng, depth + 1) for _ in range(rng.choice((0, 1, 1, 3)))]
        case inspect.TupleType():
            return [absurd(each, rng, depth + 1) for each in info.item_types]
        case inspect.DictType():
            return {absurd(info.key_type, rng): absurd(info.value_type, rng, depth + 1) for _ in range(2)}
        case inspect.LiteralType():
            return rng.choice(info.values)
        case inspect.BytesType():
            return rng.randbytes(rng.choice((0, 1, 16, 1000)))
    kinds = {
        inspect.IntType: _INTS,
        inspect.FloatType: _FLOATS,
        inspect.StrType: _TEXTS,
        inspect.BoolType: (False, True),
    }
    return rng.choice(kinds.get(type(info), [None]))


def mutated(value, info, rng, spared=()):
    """With one absurd part, at any depth, but in no field whose name is `spared`."""
    if rng.random() < 0.9 or isinstance(value, wire.Message):
        match info:
            case inspect.Metadata():
                return mutated(value, info.type, rng, spared)
            case inspect.UnionType() if isinstance(value, msgspec.Struct):
                own = next(each for each in info.types if getattr(each, "cls", None) is type(value))
                return mutated(value, own, rng, spared)
            case inspect.StructType() if fields := [each for each in info.fields if each.name not in spared]:
                field = rng.choice(fields)
                return replace(value, **{field.name: mutated(getattr(value, field.name), field.type, rng, spared)})
            case inspect.ListType() | inspect.VarTupleType() if value:
                at = rng.randrange(len(value))
                return [*value[:at], mutated(value[at], info.item_type, rng, spared), *value[at + 1 :]]
            case inspect.DictType() if value:
                return value | {rng.choice(list(value)): absurd(info.value_type, rng)}
            case inspect.IntType() if rng.random() < 0.3:
                return min(max(value + rng.choice((-1, 1, 5)), _INTS[0]), _INTS[-1])
    return value if isinstance(value, wire.Message) else absurd(info, rng)


def like(message, info, rng):
    """A message of any kind in that union, in this one's place in its session or transfer."""
    other = absurd(info, rng)
    shared = {"session", "number", "transfer", "first"} & {*other.__struct_fields__} & {*message.__struct_fields__}
    return replace(other, **{name: getattr(message, name) for name in sorted(shared)})
