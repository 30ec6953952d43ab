"""Checks a structural tag, in either of its forms."""

from typing import Annotated, Any

import msgspec

from engine.grammar.ebnf import vetted_ebnf
from engine.grammar.errors import GrammarError
from engine.grammar.notation import Notation

Format = dict[str, Any]

_SOME = Annotated[list[Format], msgspec.Meta(min_length=1)]
_TAGS = {"tags": _SOME, "at_least_one?": bool, "stop_after_first?": bool}
_FIELDS: dict[str, dict[str, Any]] = {
    "const_string": {"value": str},
    "json_schema": {
        "json_schema": Any,
        "label?": str,
        "lenient?": bool,
        "closed?": bool,
        "fallback?": Any,
        "notation?": Notation,
        "types?": dict[str, list[str]],
    },
    "regex": {"pattern": str},
    "grammar": {"grammar": str},
    "any_text": {"excludes?": list[str]},
    **{kind: {"elements": _SOME} for kind in ("sequence", "or")},
    **{kind: {"content": Format} for kind in ("optional", "plus", "star")},
    "repeat": {"content": Format, "min": Annotated[int, msgspec.Meta(ge=0)], "max": int},
    "tag": {"begin": str, "content": Format, "end": str | list[str]},
    "triggered_tags": {"triggers": list[str], "excludes?": list[str], **_TAGS},
    "tags_with_separator": {"separator": str, **_TAGS},
}
_DEFAULTS = {"style": "json", "syntax": "ebnf"}  # as xgrammar's own classes write them out


def vetted_tag(tag: Any) -> Format:
    if not isinstance(tag, dict) or ("format" in tag) == ("structures" in tag):
        raise GrammarError("a structural tag must be an object with either `format`, or `structures` and `triggers`")
    if "format" in tag:
        return _format(_only(tag, {"format": Format}, "#")["format"], "#/format")
    tag, tags = _only(tag, {"structures": _SOME, "triggers": list[str], "at_least_one?": bool}, "#"), []
    for index, given in enumerate(tag.pop("structures")):
        content = {"type": "json_schema", "json_schema": given.get("schema"), "label": f"#/structures/{index}/schema"}
        tags.append(
            {"type": "tag", "content": content}
            | _only(given, {"begin": str, "schema": Any, "end": str}, f"#/structures/{index}")
        )
    return tag | {"type": "triggered_tags", "tags": tags}


def _format(given: Format, place: str) -> Format:
    if (kind := str(given.get("type"))) not in _FIELDS:
        raise GrammarError(f"type at {place} must be one of {', '.join(_FIELDS)}")
    format: Format = {"type": kind} | _only(given, _FIELDS[kind], place)
    if kind == "json_schema":
        format.setdefault("label", f"{place}/json_schema")
    if kind == "grammar":
        format["grammar"] = vetted_ebnf(format["grammar"])
    if "content" in format:
        format["content"] = _format(format["content"], f"{place}/content")
    for name in format.keys() & {"elements", "tags"}:
        format[name] = [
            _format(each | {"type": "tag"} if name == "tags" else each, f"{place}/{name}/{at}")
            for at, each in enumerate(format[name])
        ]
    return format


def _only(given: Format, fields: dict[str, Any], place: str) -> Format:
    types = {
        name.rstrip("?"): shape for name, shape in fields.items() if name[-1] != "?" or given.get(name[:-1]) is not None
    }
    for name in given.keys() - types.keys() - {"type"}:
        if given[name] and given[name] != _DEFAULTS.get(name):
            raise GrammarError(f"{name[:64]!r} at {place} is not supported")
    try:
        return {each: msgspec.convert(given.get(name := each), shape) for each, shape in types.items()}
    except msgspec.ValidationError as error:
        raise GrammarError(f"{name} at {place} is malformed: {error}") from None
