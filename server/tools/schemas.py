"""Rewrites a tool's schema for a template that shows it keyword by keyword, and knows only the plainest.

Only the prompt gets the result. The grammar and the parser keep to the schema as it was given.
"""

import json
from typing import Any

from server.tools.types import target

_GROWTH = 16  # times its size; references to references could make it exponential
_DEEPEST = 32
_NULL = {"type": "null"}


def plain_schema(root: dict[str, Any]) -> dict[str, Any]:
    """With references written out, and OpenAPI's `nullable` for an optional value. pydantic writes both."""
    room = _GROWTH * len(json.dumps(root))

    def plain(schema: Any, outer: tuple[int, ...]) -> Any:
        nonlocal room
        if not isinstance(schema, dict) or len(outer) > _DEEPEST:
            return schema
        found, options = target(root, schema.get("$ref")), schema.get("anyOf", [])
        if isinstance(found, dict) and id(found) not in outer and room > 0:
            room -= len(json.dumps(found))
            return plain(found | _without(schema, "$ref"), (*outer, id(found)))
        outer = (*outer, id(schema))
        is_optional = isinstance(options, list) and len(options) == 2 and _NULL in options
        if is_optional and isinstance(other := options[options[0] == _NULL], dict):
            return plain(other | _without(schema, "anyOf") | {"nullable": True}, outer)
        schema = {key: plain(value, outer) if key == "items" else value for key, value in schema.items()}
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: plain(each, outer) for name, each in properties.items()}
        if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"], ensure_ascii=False)  # a template adds it to a string
        return schema

    return dict(plain(root, ()))


def _without(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in schema.items() if name != key}
