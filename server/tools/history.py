"""Rewrites a conversation's tools, calls and results into what a chat template can take."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from server.text.authored import joined, own
from server.tools.formats import HERMES, CallFormat
from server.tools.prompts import ToolPrompt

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
_SYSTEM_ROLES = ("system", "developer")
_TOOL_FIELD = re.compile(r"\{(name|description|parameters|function)\}")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def text_of(message: Message) -> str:
    """Its content. Text parts get a line each, as in vLLM."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def as_plain_turns(messages: list[Message], tools: list[dict[str, Any]], has_system_role: bool) -> list[Message]:
    """The built-in template: all is said in Hermes's format, inside turns that any chat template can write."""
    groups: list[list[Message]] = []
    before = ""  # the role of the previous message
    for message in messages:
        role, turn = message["role"], with_calls_as_text(message, HERMES)
        if role == "tool":
            turn = _as_users_turn(message)
        if {before, role} not in ({"tool"}, {"tool", "user"}):  # a template may demand that the roles alternate
            groups.append([])
        groups[-1].append(turn)
        before = role
    turns = list(map(_as_one_turn, groups))
    if not tools:
        return turns
    instructions, first = _filled(_INSTRUCTIONS, "\n".join(map(_json, tools)), own(_EXAMPLE)), turns[0]
    if first["role"] in _SYSTEM_ROLES:
        return [first | {"content": _filled("{}\n\n{}", text_of(first), instructions)}, *turns[1:]]
    if has_system_role:
        return [{"role": "system", "content": _filled("You are a helpful assistant. {}", instructions)}, *turns]
    return [first | {"content": _filled("{}\n\n{}", instructions, text_of(first))}, *turns[1:]]


def with_one_system(messages: list[Message]) -> list[Message]:
    """All instructions in the first message, for a template that leaves out or refuses later ones."""
    if not any(each["role"] in _SYSTEM_ROLES for each in messages[1:]):
        return messages
    systems = [each for each in messages if each["role"] in _SYSTEM_ROLES]
    first = systems[0] | {"content": "\n\n".join(map(text_of, systems))}
    return [first, *(each for each in messages if each["role"] not in _SYSTEM_ROLES)]


def with_attributed_results(messages: list[Message]) -> list[Message]:
    """For a template that finds a result by its call. Without the id of one, it answers the call in its place."""
    turns: list[Message] = []
    calls: list[dict[str, Any]] = []
    ids, place = set[str](), 0
    for message in messages:
        if message["role"] != "tool":
            calls, place = message.get("tool_calls", []), -1
            ids = {call["id"] for call in calls}
        elif not calls:
            message = _as_users_turn(message)
        elif message.get("tool_call_id") not in ids:
            call = calls[min(place, len(calls) - 1)]
            known = {"tool_call_id": call["id"]} if call["id"] else {}
            message = {"name": call["function"]["name"]} | message | known
        turns.append(message)
        place += 1
    return turns


def with_single_calls(messages: list[Message]) -> list[Message]:
    """A turn for each call, for a template that refuses more."""
    turns = []
    for message in messages:
        calls = message.get("tool_calls", [])
        turns.append(message | {"tool_calls": calls[:1]} if calls else message)
        turns += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return turns


def with_paired_calls(messages: list[Message]) -> list[Message]:
    """Each call and then its result, for a template that writes a turn's first call and names results after it."""
    turns: list[list[Message]] = []
    waiting: dict[str, deque[list[Message]]] = {}  # the turns that have no result yet, by their call's id
    for message in messages:
        if message["role"] != "tool":
            waiting = {}
            for turn in with_single_calls([message]):
                turns.append([turn])
                for call in turn.get("tool_calls", ()):
                    waiting.setdefault(call["id"], deque()).append(turns[-1])
        elif unanswered := waiting.get(message.get("tool_call_id", "")):
            unanswered.popleft().append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def with_words_as_reasoning(message: Message) -> Message:
    """For a template that has no place for content before a call."""
    if not (message.get("tool_calls") and message["content"]):
        return message
    reasoning = "\n".join(filter(None, [message.get("reasoning_content"), text_of(message)]))
    return message | {"content": "", "reasoning_content": reasoning}


def with_object_arguments(message: Message) -> Message:
    """Arguments that were cut off are a string, which only JSON can hold. In another notation they are left out."""
    return _with_arguments(message, lambda given: {} if isinstance(given, str) else given)


def with_text_arguments(message: Message) -> Message:
    """For a template that takes arguments as OpenAI's API has them."""
    return _with_arguments(message, lambda given: given if isinstance(given, str) else _json(given))


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def with_tool_prompt(messages: list[Message], tools: list[dict[str, Any]], prompt: ToolPrompt) -> list[Message]:
    """For a template that shows no tools."""
    if messages[0]["role"] not in _SYSTEM_ROLES:
        messages = [{"role": "system", "content": ""}, *messages]
    parts, frame = [text_of(messages[0]), own("\n\n" + prompt.before)], _TOOL_FIELD.split(prompt.each)
    for function in (tool["function"] for tool in tools):
        as_json = {"parameters": _json(function.get("parameters", {})), "function": _json(function)}
        fields = {"description": ""} | function | as_json
        parts += [fields[each] if at % 2 else own(each) for at, each in enumerate(frame)]
    return [messages[0] | {"content": joined([*parts, own(prompt.after)])}, *messages[1:]]


def with_numbered_ids(messages: list[Message], format: CallFormat) -> list[Message]:
    """A model that writes its calls' ids goes wrong if it is shown others. Results follow their calls' new ids."""
    turns, numbers = [], count()
    renamed: dict[str, deque[str]] = {}
    for message in messages:
        if message["role"] == "tool" and (ids := renamed.get(message.get("tool_call_id", ""))):
            message = message | {"tool_call_id": ids.popleft() if len(ids) > 1 else ids[0]}
        elif calls := message.get("tool_calls"):
            renamed, numbered = {}, []
            for call in calls:
                numbered.append(call | {"id": format.numbered_id(call["function"]["name"], next(numbers))})
                renamed.setdefault(call["id"], deque()).append(numbered[-1]["id"])
            message = message | {"tool_calls": numbered}
        turns.append(message)
    return turns


def with_tools_in_system(messages: list[Message], tools: list[dict[str, Any]], key: str) -> list[Message]:
    if messages[0]["role"] not in _SYSTEM_ROLES:
        messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
    return [messages[0] | {key: _json([tool["function"] for tool in tools])}, *messages[1:]]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """With call ids of nine letters and digits."""

    def short(id: str) -> str:
        return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(id.encode()).hexdigest()[:9]

    def shortened(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        calls = [call | {"id": short(call.get("id", ""))} for call in message.get("tool_calls", [])]
        return message | {"tool_calls": calls} if calls else message

    return list(map(shortened, messages))


def _as_users_turn(result: Message) -> Message:
    return {"role": "user", "content": _filled("<tool_response>\n{}\n</tool_response>", text_of(result))}


def _as_one_turn(turns: list[Message]) -> Message:
    if len(turns) == 1:
        return turns[0]
    content = _filled("\n".join(["{}"] * len(turns)), *map(text_of, turns))
    return {key: value for turn in turns for key, value in turn.items()} | {"content": content}


def with_calls_as_text(message: Message, format: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    texts = [text for each in functions for text in (each["name"], _json(each["arguments"]))]
    parts = list(filter(None, [text_of(message), _filled(format.frame(len(functions)).replace("%s", "{}"), *texts)]))
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": _filled("\n".join(["{}"] * len(parts)), *parts)}


def _filled(frame: str, *texts: str) -> str:
    """`frame` is our own text, so its tags may be control tokens. Each {} takes a text."""
    first, *rest = map(own, frame.split("{}"))
    return joined([first, *(part for pair in zip(texts, rest, strict=True) for part in pair)])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
