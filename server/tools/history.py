"""Rewrites a conversation's tools, calls and results into what a chat template can take."""

import hashlib
import json
import re
from typing import Any

from server.text.authored import joined, own
from server.tools.formats import HERMES

Message = dict[str, Any]

# It must not name <tool_response>, or a small model writes its calls in that tag.
_INSTRUCTIONS = """You have these functions:
<tools>
{}
</tools>

To call a function, reply with its name and arguments in this format:
{}

When you are given a function's result, or need no function, answer the user in plain words."""
_EXAMPLE = HERMES.written("function_name", '{"argument_name": "value"}')
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


def text_of(message: Message) -> str:
    """Its content. Text parts get a line each, as in vLLM."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def as_plain_turns(messages: list[Message], tools: list[dict[str, Any]], has_system_role: bool) -> list[Message]:
    """The built-in template: all is said in Hermes's format, inside turns that any chat template can write."""
    groups: list[list[Message]] = []
    before = ""  # the role of the previous message
    for message in messages:
        role, turn = message["role"], _with_calls_as_text(message)
        if role == "tool":
            turn = {"role": "user", "content": _filled("<tool_response>\n{}\n</tool_response>", text_of(message))}
        if {before, role} not in ({"tool"}, {"tool", "user"}):  # a template may demand that the roles alternate
            groups.append([])
        groups[-1].append(turn)
        before = role
    turns = list(map(_as_one_turn, groups))
    if not tools:
        return turns
    instructions, first = _filled(_INSTRUCTIONS, "\n".join(map(_json, tools)), own(_EXAMPLE)), turns[0]
    if first["role"] in ("system", "developer"):
        return [first | {"content": _filled("{}\n\n{}", text_of(first), instructions)}, *turns[1:]]
    if has_system_role:
        return [{"role": "system", "content": _filled("You are a helpful assistant. {}", instructions)}, *turns]
    return [first | {"content": _filled("{}\n\n{}", instructions, text_of(first))}, *turns[1:]]


def with_single_calls(messages: list[Message]) -> list[Message]:
    """A turn for each call, as Llama 3's template demands."""
    turns = []
    for message in messages:
        calls = message.get("tool_calls", [])
        turns.append(message | {"tool_calls": calls[:1]} if calls else message)
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return turns


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand call ids of nine letters and digits."""

    def short(id: str) -> str:
        return id if _MISTRAL_ID.fullmatch(id) else hashlib.sha256(id.encode()).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", [])]
        return message | {"tool_calls": calls} if calls else message

    return list(map(shortened, messages))


def _as_one_turn(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    content = _filled("\n".join(["{}"] * len(turns)), *map(text_of, turns))
    return {key: value for turn in turns for key, value in turn.items()} | {"content": content}


def _with_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [_filled(HERMES.written("{}", "{}"), each["name"], _json(each["arguments"])) for each in functions]
    parts = list(filter(None, [text_of(message), *calls]))
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": _filled("\n".join(["{}"] * len(parts)), *parts)}


def _filled(frame: str, *texts: str) -> str:
    """`frame` is the built-in template's own text, so its tags may be control tokens. Each {} takes a text."""
    first, *rest = map(own, frame.split("{}"))
    return joined([first, *(part for pair in zip(texts, rest, strict=True) for part in pair)])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
