"""One grammar for a whole chat reply: its reasoning, then its calls or its constrained content."""

from dataclasses import replace
from typing import Any

import msgspec

from server.protocol.constraints import ANY_OBJECT, Constraint
from server.tools.fields import Function, Offer
from server.tools.formats import CallFormat, Channels
from server.tools.parser import Expected
from server.tools.types import Types

Node = dict[str, Any]  # one of xgrammar's structural tag formats

_NUMBER: Node = {"type": "regex", "pattern": "[0-9]{1,6}"}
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
            answer = _calls(expected, expected.calls, offer)
        elif given:
            answer = _either(_calls(expected, expected.calls, offer), _answer(expected, _content(given[0])))
            field = given[0].field
        elif channels := expected.calls.channels:
            answer = _message_or_call(expected, channels, _calls(expected, expected.calls, offer))
        else:
            answer = _answer(expected, _text_or_calls(expected, expected.calls, offer))
    elif given and expected.reasoning:
        answer, field = _answer(expected, _content(given[0])), given[0].field
    else:
        return given
    return [Constraint(field, "structural_tag", {"format": _after_reasoning(expected, answer)}, marker_ids)]


def _after_reasoning(expected: Expected, answer: Node) -> Node:
    if not expected.reasoning:
        return answer
    begin = "" if expected.opened else expected.reasoning.opener
    thought, channels = _tag(begin, {"type": "any_text"}, expected.reasoning.closer), expected.reasoning.channels
    reasoning = _sequence(thought, channels.start + channels.role if channels else _repeat("\n", 0, 2))
    if expected.reasoning.lead and not expected.opened:
        reasoning = _sequence(_optional(expected.reasoning.lead), reasoning)
    return _sequence(reasoning if expected.opened else _optional(reasoning), answer)


def _answer(expected: Expected, content: Node) -> Node:
    """With its header, if there are channels. A reply that cannot reason is inside a message already."""
    channels = expected.reasoning and expected.reasoning.channels
    return _sequence(channels.header(channels.answer), content) if channels else content


def _message_or_call(expected: Expected, channels: Channels, call: Node) -> Node:
    text = {"type": "any_text", "excludes": [channels.start, channels.channel, channels.end, channels.body]}
    aside = _tag(channels.header(channels.aside), text, channels.end + channels.start + channels.role)
    return _either(call, _sequence(aside, call), _answer(expected, text))


def _content(constraint: Constraint) -> Node:
    if constraint.kind == "json_schema":
        return _schema(constraint.source)
    if constraint.kind == "regex":
        return {"type": "regex", "pattern": constraint.source}
    return {"type": "grammar", "grammar": constraint.source}


def _calls(expected: Expected, format: CallFormat, offer: Offer) -> Node:
    marker = _optional(format.marker) if format.bare else _node(format.marker)
    marker = _either(marker, *map(_node, format.other_markers)) if format.other_markers else marker
    section = _sequence(marker, _inside(expected, format, offer), format.closer)
    if format.channels:
        return section
    if offer.single or format.separator is not None:
        return _answer(expected, section)
    return _answer(expected, {"type": "plus", "content": _sequence(section, _optional("\n"))})


def _text_or_calls(expected: Expected, format: CallFormat, offer: Offer) -> Node:
    excluded = [expected.reasoning.opener] if expected.reasoning else []
    if format.bare:
        # Text cannot begin as a call does. Its first character may be a marker's, so the rest of each is excluded.
        rest = {"type": "any_text", "excludes": [marker[1:] for marker in (format.marker, *excluded)]}
        text = _sequence({"type": "regex", "pattern": r"[ \t\r\n]*[^ \t\r\n{]"}, rest)
        return _either(_calls(replace(expected, reasoning=None), format, offer), text)
    ways = [replace(format, marker=each) for each in (format.marker, *format.other_markers)]
    ways += [replace(format, marker=each, opener="", head=format.head.removeprefix(each)) for each in format.unmarked]
    return {
        "type": "triggered_tags",
        "triggers": [each.marker for each in ways],
        "tags": [_tag(each.marker, _inside(expected, each, offer), each.closer) for each in ways],
        "excludes": excluded,
        "stop_after_first": offer.single,
    }


def _inside(expected: Expected, format: CallFormat, offer: Offer) -> Node:
    """What lies between a section's marker and its closer."""
    tags, unchecked = [], []
    notation = {"notation": msgspec.to_builtins(format.notation)} if format.notation else {}
    number: list[Node | str] = [format.numbered[0], _NUMBER, format.numbered[1]] if format.numbered else []
    for place, function in offer.functions.items():
        if function.strict or offer.forced:
            arguments = _arguments(function, place, expected.types.get(function.name)) | notation
            content = _sequence(*number, arguments) if number else arguments
            tags.append(_tag(format.head % function.name, content, format.tail))
        else:
            unchecked.append(_node(format.head % function.name))
    if unchecked:  # they share their arguments' rules, which would otherwise be compiled for each
        tags.append(_tag("", _sequence(_either(*unchecked), *number, _schema(ANY_OBJECT) | notation), format.tail))
    if offer.single or format.separator is None:
        return _sequence(format.opener, _either(*tags))
    calls = {"type": "tags_with_separator", "tags": tags, "separator": format.separator, "at_least_one": True}
    return _sequence(format.opener, calls)


def _arguments(function: Function, place: int, types: Types | None) -> Node:
    schema = function.parameters | ANY_OBJECT if function.parameters else _NO_ARGUMENTS
    node = _schema(schema, f"tools[{place}].function.parameters#") | ({"types": types} if types else {})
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
