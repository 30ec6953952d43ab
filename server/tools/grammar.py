"""One grammar for a whole chat reply: its reasoning, then its calls or its constrained content."""

from typing import Any

from server.protocol.constraints import ANY_OBJECT, Constraint
from server.tools.fields import Function, Offer
from server.tools.formats import CallFormat
from server.tools.parser import Expected

Node = dict[str, Any]  # one of xgrammar's structural tag formats

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def reply_constraints(
    given: list[Constraint], expected: Expected, offer: Offer | None, marker_ids: tuple[int, ...]
) -> list[Constraint]:
    """What enforces the offer and the client's own constraints. More than one cannot be had together."""
    field = "tool_choice" if offer and offer.forced else "tools"
    if len(given) > 1 or (given and given[0].kind == "structural_tag"):  # a tag describes the whole reply itself
        return [*given, Constraint(field, "structural_tag", "")] if offer and offer.needs_grammar else given
    if offer and expected.calls and (offer.needs_grammar or given):
        if offer.forced:
            answer = _calls(expected.calls, offer)
        elif given:
            answer, field = _either(_calls(expected.calls, offer), _content(given[0])), given[0].field
        else:
            answer = _text_or_calls(expected.calls, offer, [expected.reasoning.opener] if expected.reasoning else [])
    elif given and expected.reasoning:
        answer, field = _content(given[0]), given[0].field
    else:
        return given
    return [Constraint(field, "structural_tag", {"format": _after_reasoning(expected, answer)}, marker_ids)]


def _after_reasoning(expected: Expected, answer: Node) -> Node:
    if not expected.reasoning:
        return answer
    begin = "" if expected.opened else expected.reasoning.opener
    thought = _tag(begin, {"type": "any_text"}, expected.reasoning.closer)
    reasoning = _sequence(thought, _repeat("\n", 0, 2))
    return _sequence(reasoning if expected.opened else _optional(reasoning), answer)


def _content(constraint: Constraint) -> Node:
    if constraint.kind == "json_schema":
        return _schema(constraint.source)
    if constraint.kind == "regex":
        return {"type": "regex", "pattern": constraint.source}
    return {"type": "grammar", "grammar": constraint.source}


def _calls(format: CallFormat, offer: Offer) -> Node:
    marker = _optional(format.marker) if format.bare else format.marker
    section = _sequence(marker, _inside(format, offer), format.closer)
    if offer.single or format.separator:
        return section
    return {"type": "plus", "content": _sequence(section, _optional("\n"))}


def _text_or_calls(format: CallFormat, offer: Offer, excluded: list[str]) -> Node:
    if format.bare:
        # Text cannot begin as a call does. Its first character may be a marker's, so the rest of each is excluded.
        rest = {"type": "any_text", "excludes": [marker[1:] for marker in (format.marker, *excluded)]}
        return _either(_calls(format, offer), _sequence({"type": "regex", "pattern": r"[ \t\r\n]*[^ \t\r\n{]"}, rest))
    return {
        "type": "triggered_tags",
        "triggers": [format.marker],
        "tags": [_tag(format.marker, _inside(format, offer), format.closer)],
        "excludes": excluded,
        "stop_after_first": offer.single,
    }


def _inside(format: CallFormat, offer: Offer) -> Node:
    """What lies between a section's marker and its closer."""
    tags, unchecked = [], []
    for place, function in offer.functions.items():
        if function.strict or offer.forced:
            tags.append(_tag(format.head % function.name, _arguments(function, place), format.tail))
        else:
            unchecked.append(_node(format.head % function.name))
    if unchecked:  # they share their arguments' rules, which would otherwise be compiled for each
        tags.append(_tag("", _sequence(_either(*unchecked), _schema(ANY_OBJECT)), format.tail))
    if offer.single or not format.separator:
        return _sequence(format.opener, _either(*tags))
    calls = {"type": "tags_with_separator", "tags": tags, "separator": format.separator, "at_least_one": True}
    return _sequence(format.opener, calls)


def _arguments(function: Function, place: int) -> Node:
    schema = function.parameters | ANY_OBJECT if function.parameters else _NO_ARGUMENTS
    node = _schema(schema, f"tools[{place}].function.parameters#")
    return node if function.strict else node | {"lenient": True, "fallback": ANY_OBJECT}


def _schema(schema: Any, label: str = "#") -> Node:
    return {"type": "json_schema", "json_schema": schema, "label": label}


def _node(part: Node | str) -> Node:
    return {"type": "const_string", "value": part} if isinstance(part, str) else part


def _tag(begin: str, content: Node, end: str) -> Node:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*parts: Node | str) -> Node:
    return {"type": "sequence", "elements": [_node(part) for part in parts if part]}


def _either(*options: Node) -> Node:
    return {"type": "or", "elements": list(options)}


def _optional(part: Node | str) -> Node:
    return {"type": "optional", "content": _node(part)}


def _repeat(part: Node | str, least: int, most: int) -> Node:
    return {"type": "repeat", "content": _node(part), "min": least, "max": most}
