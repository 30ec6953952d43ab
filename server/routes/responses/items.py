"""Input items, and the messages that they make."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.errors import RequestError
from server.generation.conversation import UNSEEN_RESULT, CalledFunction, ContentPart, HistoryItem, Message, ToolCall
from server.protocol.body import Items
from server.routes.responses.tools import Declared, Toolbox, full_name

_PACKED = "baton1:"  # begins our `encrypted_content`, and is its format's version
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class Part(ContentPart):
    lacking = {}  # a part is refused by its type, which a tool's result may have
    text_types = ("input_text", "output_text", "reasoning_text", "summary_text", "text")

    def in_result(self, place: str) -> str:
        return UNSEEN_RESULT if self.type in ("input_image", "input_file") else self.words(place)


class Item(HistoryItem):
    """It has the fields of every type."""

    lacking = {"tool_calls": ()}  # a message in Chat's shape

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Items[Part] | None = None
    summary: Items[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | Items[Part] | None = None
    tools: Items[Declared] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")

    def texts(self, name: str, place: str) -> list[str]:
        if isinstance(value := self.required(name, place), str):
            return [value]
        read = Part.in_result if name == "output" else Part.words
        return [read(part, f"{place}.{name}[{at}]") for at, part in enumerate(value)]

    def reasoning(self, place: str) -> str:
        """Clients keep different parts of it."""
        if self.content:
            return "".join(self.texts("content", place))
        if (packed := self.encrypted_content or "").startswith(_PACKED):
            with suppress(ValueError):
                return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
            raise RequestError(f"{place}.encrypted_content", "is damaged")
        return "\n\n".join(self.texts("summary", place)) if self.summary else ""

    def call(self, place: str) -> ToolCall:
        name = "tool_search" if self.type == "tool_search_call" else self.required("name", place)
        arguments = {"input": self.required("input", place)} if self.type == "custom_tool_call" else self.arguments
        function = CalledFunction(name=full_name(self.namespace, name), arguments=arguments)
        return ToolCall(id=self.required("call_id", place), function=function)


def packed(reasoning: str) -> str:
    """For `encrypted_content`. It is not secret: the same item has the text."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


@dataclass
class _Reply:
    """The items of one assistant's turn, which a chat template takes as one message."""

    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        content, reasoning = "".join(self.texts), "".join(self.reasoning) or None
        return Message(role="assistant", content=content, reasoning_content=reasoning, tool_calls=self.calls)


def messages_of(items: Iterable[tuple[str, Item]], toolbox: Toolbox) -> list[Message]:
    """Each item comes with its place in the request. The tools that items bring go into `toolbox`."""
    turns: list[Message | _Reply] = []
    before = ""

    def reply(is_new: bool = False) -> _Reply:
        last = turns[-1] if turns else None
        if is_new or not isinstance(last, _Reply):
            turns.append(last := _Reply())
        return last

    for place, item in items:
        if (kind := item.kind) == "message":
            if (role := item.required("role", place)) == "assistant":
                reply(is_new=before == "message").texts.extend(item.texts("content", place))
            else:
                turns.append(Message(role=role, content=_content(item.texts("content", place))))
        elif kind == "reasoning":
            if text := item.reasoning(place):
                reply().reasoning.append(text)
        elif kind in _CALLS:
            reply().calls.append(item.call(place))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            content = _content(item.texts("output", place))
            turns.append(Message(role="tool", content=content, tool_call_id=item.required("call_id", place)))
        elif kind in ("additional_tools", "tool_search_output"):
            names = toolbox.add(item.required("tools", place), f"{place}.tools")
            if kind == "tool_search_output":
                turns.append(Message(role="tool", content=f"Tools found: {names}", tool_call_id=item.call_id))
        else:
            raise RequestError(f"{place}.type", f"{kind[:64]!r} is not supported")
        before = kind
    return [turn.message() if isinstance(turn, _Reply) else turn for turn in turns]


def _content(texts: list[str]) -> str | list[ContentPart]:
    return texts[0] if len(texts) == 1 else [ContentPart(type="text", text=text) for text in texts]
