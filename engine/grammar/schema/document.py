"""A schema document: checks the keywords of each subschema, and follows references."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from engine.grammar.errors import GrammarError
from engine.grammar.schema.formats import FORMATS, HINTS, INTEGER_BITS

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
MOST_COUNT = 1_000_000


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _list_of(test: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, list) and all(map(test, value))


_Form = tuple[str, Callable[[Any], bool]]
_SCHEMA: _Form = "a schema", _is_schema
_SCHEMAS: _Form = "a list of one or more schemas", lambda value: _list_of(_is_schema, value) and bool(value)
_NUMBER: _Form = "a number", _is_number
_COUNT: _Form = "a whole number, 0 or more", lambda value: _is_number(value) and value >= 0 and value == int(value)
_STRING: _Form = "a string", lambda value: isinstance(value, str)

ENFORCED: dict[str, _Form] = {
    "type": (
        f"one of {', '.join(TYPES)}, or a list of them",
        lambda it: it in TYPES or _list_of(TYPES.__contains__, it),
    ),
    "enum": ("a list", lambda value: isinstance(value, list)),
    "const": ("a value", lambda value: True),
    "properties": ("an object of schemas", lambda it: isinstance(it, dict) and all(map(_is_schema, it.values()))),
    "required": ("a list of names", lambda value: _list_of(_STRING[1], value)),
    "items": ("a schema or a list of them", lambda value: _is_schema(value) or _list_of(_is_schema, value)),
    **dict.fromkeys(("$ref", "pattern", "format"), _STRING),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _SCHEMA),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _SCHEMAS),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _COUNT),
}

# The rest of JSON Schema's assertions, each with the values at which it asks for nothing. Any other key is an
# annotation, by the standard.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    **dict.fromkeys(("patternProperties", "dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("not", "if", "then", "else", "contains", "minContains", "maxContains", "multipleOf"), ()),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"), ()),
}


@dataclass(frozen=True, eq=False)
class Schema:
    """One subschema. A document has one object for each place, so identity compares them."""

    document: "Document"
    path: tuple[str | int, ...]
    keywords: dict[str, Any]  # only those that constrain

    def child(self, *steps: str | int) -> "Schema":
        return self.document.at((*self.path, *steps))

    def children(self, keyword: str) -> list["Schema"]:
        return [self.child(keyword, index) for index in range(len(self.keywords[keyword]))]

    def refusal(self, keyword: str, problem: str) -> GrammarError:
        place = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in self.path)
        return GrammarError(f"{keyword} at {json.dumps(self.document.place + place[-200:])[1:-1]} {problem}")

    def referred(self) -> "Schema":
        reference = unquote(self.keywords["$ref"])
        if reference != "#" and not reference.startswith("#/"):
            raise self.refusal("$ref", "must point into this schema, as #/$defs/name does")
        value: Any = self.document.root
        path: list[str | int] = []
        try:
            for step in reference.split("/")[1:]:
                path.append(int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~"))
                value = value[path[-1]]
        except (LookupError, TypeError, ValueError):
            value = None
        if not _is_schema(value):
            raise self.refusal("$ref", "points to no schema")
        return self.document.at(tuple(path))


class Document:
    def __init__(self, root: Any, place: str) -> None:
        if not _is_schema(root):
            raise GrammarError(f"the schema at {place} must be a JSON object")
        self.root = root
        self.place = place
        self._schemas: dict[tuple[str | int, ...], Schema] = {}

    def at(self, path: tuple[str | int, ...]) -> Schema:
        if path not in self._schemas:
            value = self.root
            for step in path:
                value = value[step]
            given = value if isinstance(value, dict) else {} if value else {"enum": []}
            schema = Schema(self, path, {name: given[name] for name in given if name in ENFORCED})
            _check(schema, given)
            self._schemas[path] = schema
        return self._schemas[path]


def _check(schema: Schema, given: dict[str, Any]) -> None:
    for keyword, value in given.items():
        if keyword in _REFUSED and value not in _REFUSED[keyword]:
            raise schema.refusal(keyword, "cannot be enforced")
        if keyword in ENFORCED and not ENFORCED[keyword][1](value):
            raise schema.refusal(keyword, f"must be {ENFORCED[keyword][0]}")
        if keyword in ("minLength", "minItems") and value > MOST_COUNT:
            raise schema.refusal(keyword, f"is above the limit of {MOST_COUNT}")
    # Beside a pattern, an unknown format is only that pattern's name, as zod writes it.
    known = (FORMATS, HINTS, INTEGER_BITS)
    if "format" in given and "pattern" not in given and not any(given["format"] in names for names in known):
        raise schema.refusal("format", f"is {given['format'][:64]!r}, which cannot be enforced")
    if "$id" in given and schema.path and '"$ref"' in json.dumps(given):
        raise schema.refusal("$id", "changes what the references inside it mean, which is not supported")
