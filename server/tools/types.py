"""The types of a tool's arguments, for the formats that write 12 and "12" alike. The grammar keeps to them too."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from engine.grammar.notation import TYPES

Types = dict[str, list[str]]  # by property, with those of the unnamed under ""

_MOST_PARTS = 256  # that are looked at for one value
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def argument_types(parameters: dict[str, Any] | None) -> Types:
    """Every type that some part of the schema gives to a property. One that is given none may have any."""
    root, found = parameters or {}, dict[str, set[str]]({"": set()})
    stated: dict[int, set[str]] = {}  # many properties may refer to one long enum
    for part in _parts(root, root):
        others = [part.get("additionalProperties"), *_mapping(part.get("patternProperties")).values()]
        for name, schema in [*_mapping(part.get("properties")).items(), *(("", each) for each in others)]:
            types = found.setdefault(name, set())
            for each in _parts(root, schema):
                types |= stated[id(each)] if id(each) in stated else stated.setdefault(id(each), _stated(each))
    return {name: sorted(types or TYPES) for name, types in found.items()}


def _parts(root: dict[str, Any], schema: Any) -> Iterator[dict[str, Any]]:
    """It, and the subschemas that may apply to the same value."""
    parts, seen = [schema], set()
    for part in parts:  # it grows
        if isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            branches = (part[it][:_MOST_PARTS] for it in ("allOf", "anyOf", "oneOf") if isinstance(part.get(it), list))
            further = [target(root, part.get("$ref")), part.get("then"), part.get("else")]
            further += [each for branch in branches for each in branch]
            parts += [each for each in further if each][: _MOST_PARTS - len(parts)]


def target(root: Any, reference: Any) -> Any:
    """What a `$ref` points to, if that is inside the schema."""
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    for step in unquote(reference).split("/")[1:]:
        if (root := _mapping(root).get(step.replace("~1", "/").replace("~0", "~"))) is None:
            break
    return root


def _stated(part: dict[str, Any]) -> set[str]:
    given, values = part.get("type"), [part["const"]] if "const" in part else part.get("enum")
    types = {each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)} & TYPES
    if not types and isinstance(values, list):
        types = {_TYPE_OF.get(type(each), "null") for each in values}
    types |= {"null"} if types and part.get("nullable") is True else set()  # OpenAPI's way
    return types | {"integer"} if "number" in types else types


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
