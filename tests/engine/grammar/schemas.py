"""Generates schemas that some value satisfies, from every keyword that is enforced."""

import random

NAMES = ["a", "b", "id", "né", 'q"', "x/y", ""]
VALUES = [None, True, 0, -3, 2.5, "", "a", 'say "hi"\n', "é😀", [1, "x"], {"k": None}]
PATTERNS = [
    r"^[a-c]{2,4}$",
    r"^\d+-\w$",
    r"[a-z]",
    r'^["\\\t]+$',
    r"^(x|yz)*$",
    r"^\S\D\W",
    r"^.[^a-z]$",
    r"^(?!a)[ab]+$",
    r"^(?=.*\d)(?!.*--)[\d-]+$",
    r"(^|,)x($|,)",
]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
FORMATS += ["uuid4", "uri-reference", "json-pointer", "regex", "uri-template"]


def generated_schemas(count, seed=0):
    return [_document(random.Random(f"{seed} {index}")) for index in range(count)]


def _document(rng):
    tree = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}}}
    definitions = {"tree": tree | {"required": ["next"]}, "leaf": _scalar(rng)}
    return rng.choice([_object, _object, _array, _any])(rng, 2) | {"$defs": definitions, "title": "Generated"}


def _any(rng, depth):
    if depth == 0 or rng.random() < 0.5:
        return _scalar(rng)
    return rng.choice([_object, _array, _choice, _reference])(rng, depth - 1)


def _scalar(rng):
    return rng.choice([_string, _string, _number, _number, _listed])(rng)


def _string(rng):
    least = rng.randint(0, 3)
    return {"type": "string"} | rng.choice(
        [
            {},
            {"minLength": least},
            {"minLength": least, "maxLength": least + rng.randint(0, 4)},
            {"pattern": rng.choice(PATTERNS)},
            {"pattern": rng.choice(PATTERNS), "minLength": min(least, 2), "maxLength": 5},
            {"format": rng.choice(FORMATS)},
        ]
    )


def _number(rng):
    kind = rng.choice(["integer", "number"])
    low = rng.choice([0, rng.randint(-120, 120), round(rng.uniform(-9, 9), 3)])
    high = low + rng.choice([2, 2.5, 1000] if kind == "integer" else [0.001, 1, 37.25])
    bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
    if kind == "integer" and rng.random() < 0.3:
        return {"type": kind, "multipleOf": rng.choice([2, 7]), "minimum": low, "maximum": low + 30}
    return {"type": kind} | {name: bound for name, bound in bounds.items() if rng.random() < 0.7}


def _listed(rng):
    return rng.choice(
        [
            {"enum": rng.sample(VALUES, 3)},
            {"const": rng.choice(VALUES)},
            {"type": "string", "enum": [*rng.sample(VALUES, 4), "ok"], "minLength": 2},
            {"type": ["boolean", "null"]},
        ]
    )


def _array(rng, depth):
    least = rng.randint(0, 2)
    schema = {"type": "array", "items": _any(rng, depth), "minItems": least}
    if rng.random() < 0.4:
        schema["prefixItems"] = [_scalar(rng) for _ in range(rng.randint(1, 2))]
        if least <= 1 and rng.random() < 0.5:
            schema["items"] = False
    return schema | ({"maxItems": least + rng.randint(0, 2)} if rng.random() < 0.6 else {})


def _object(rng, depth):
    if rng.random() < 0.2:
        names = rng.choice([{}, {"pattern": "^[a-c]+$"}, {"enum": NAMES}, {"maxLength": 2}])
        limits = {"minProperties": rng.randint(0, 1), "maxProperties": rng.randint(1, 3)}
        return {"type": "object", "additionalProperties": _any(rng, depth), "propertyNames": names, **limits}
    properties = {name: _any(rng, depth) for name in rng.sample(NAMES, rng.randint(1, 3))}
    schema = {"type": "object", "properties": properties, "required": [n for n in properties if rng.random() < 0.7]}
    patterns = {"^z": {"type": "integer"}, "^z.*y$": {"minimum": 5}}
    overlapping = {"patternProperties": patterns, "additionalProperties": False}
    return schema | rng.choice(
        [{}, {"additionalProperties": False}, {"additionalProperties": _scalar(rng)}, overlapping]
    )


def _choice(rng, depth):
    def tagged(tag):
        properties = {"kind": {"const": tag}, "value": _any(rng, depth)}
        return {"type": "object", "properties": properties, "required": rng.choice([[], ["kind"], ["value"]])}

    return rng.choice(
        [
            {"anyOf": [_any(rng, depth), _any(rng, depth)]},
            {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"type": ["string", "number"], "not": rng.choice([_string(rng) | {"format": ""}, {"enum": VALUES}])},
            {"if": {"type": "string"}, "then": _string(rng), "else": _number(rng)},
            {"properties": {"a": _scalar(rng), "b": _scalar(rng)}, "dependentRequired": {"a": ["b"]}},
            {"type": "array", "items": {"enum": ["a", "b", 1, None]}, "uniqueItems": True, "minItems": 2},
            {"oneOf": [tagged("cat"), tagged("dog")]},
            {"oneOf": [_string(rng), _number(rng), {"type": "null"}]},
            {"type": "integer", "minimum": -5, "anyOf": [{"maximum": 3}, {"minimum": 90, "maximum": 110}]},
            {"allOf": [{"properties": {name: _scalar(rng)}, "required": [name]} for name in "ab"], "type": "object"},
        ]
    )


def _reference(rng, depth):
    return {"$ref": f"#/$defs/{rng.choice(['tree', 'leaf'])}", "description": "Refers to a definition"}
