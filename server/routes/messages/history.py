"""Anthropic's turns of blocks, and the messages that they stand for."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any, Literal

from engine.errors import RequestError
from server.generation.conversation import MAX_MESSAGES, UNSEEN_RESULT, CalledFunction, HistoryItem, Message, ToolCall
from server.protocol.body import Items

# Claude Code begins its system prompt with this line. It differs in each request, so no prefix would be found again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class Part(HistoryItem):
    type: str
    text: str | None = None
    tool_name: str | None = None
    source: Any = None

    def words(self, place: str) -> str:
        if self.type not in ("text", "tool_reference"):  # every tool is in the prompt, so its name is reference enough
            raise RequestError(f"{place}.type", f"{self.type[:64]!r} is not supported")
        return self.required("text" if self.type == "text" else "tool_name", place)

    def in_result(self, place: str) -> str:
        match self.type, self.source:
            case "document", {"type": "text", "data": str(text)}:
                return text
            case "image" | "document", _:
                return UNSEEN_RESULT
        return self.words(place)


class Block(Part):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | Items[Part] | dict[str, Any] | None = None  # an object in the results of some server tools
    is_error: bool | None = None

    def call(self, place: str) -> ToolCall:
        function = CalledFunction(name=self.required("name", place), arguments=self.input)
        return ToolCall(id=self.required("id", place), function=function)

    def result(self, place: str) -> Message:
        if isinstance(self.content, dict):
            raise RequestError(f"{place}.content", "must be a string or a list of blocks")
        text = "Error: " * bool(self.is_error) + _lines(_texts(self.content, f"{place}.content", Part.in_result))
        return Message(role="tool", content=text, tool_call_id=self.required("tool_use_id", place))


class Turn(HistoryItem):
    lacking = {"tool_calls": ()}  # OpenAI's

    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    def blocks(self, place: str) -> Iterator[tuple[str, Block]]:
        """Each with its place in the request."""
        if self.content is None and self.role != "system":  # which may only set an effort
            raise RequestError(f"{place}.content", "is required")
        # Were a user's empty turn left out, the assistant's before it would be taken for a prefill.
        content = "" if self.role == "user" and not self.content else self.content
        blocks = [Block(type="text", text=content)] if isinstance(content, str) else content or []
        for index, block in enumerate(blocks):
            if block.type not in _BLOCK_TYPES[self.role]:
                problem = f"{block.type[:64]!r} is not supported with the role {self.role}"
                raise RequestError(f"{place}.content[{index}].type", problem)
            yield f"{place}.content[{index}]", block


def messages_of(system: str | list[Part] | None, turns: list[Turn], keeps_later_system: bool) -> list[Message]:
    """Neighbours of one role are one turn, as they are for Anthropic."""
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    blocks: list[tuple[str, str, Block]] = [
        ("system", "system", Block(type="text", text=_BILLING_LINE.sub("", text))) for text in _texts(system, "system")
    ]
    has_begun = False
    for index, turn in enumerate(turns):
        has_begun |= turn.role != "system"
        if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < last_question):
            # Agents add reminders as they go. Moved to the top, each would change all of the prompt after it.
            role = "user" if turn.role == "system" and has_begun and not keeps_later_system else turn.role
            blocks += [(role, *each) for each in turn.blocks(f"messages[{index}]")]
    messages: list[Message] = []
    for role, group in groupby(blocks, lambda each: each[0]):
        messages += _messages(role, [(place, block) for _, place, block in group])
    if len(messages) > MAX_MESSAGES:
        raise RequestError("messages", f"has {len(messages)} turns and tool results; the limit is {MAX_MESSAGES}")
    return messages


def _messages(role: str, blocks: list[tuple[str, Block]]) -> list[Message]:
    texts = [block.words(place) for place, block in blocks if block.type == "text"]
    if role == "assistant":  # its blocks are pieces of what the model wrote, so nothing goes between them
        thought = "".join(block.required("thinking", place) for place, block in blocks if block.type == "thinking")
        calls = [block.call(place) for place, block in blocks if block.type == "tool_use"]
        return [Message(role="assistant", content="".join(texts), reasoning_content=thought or None, tool_calls=calls)]
    if role == "system":
        return [Message(role="system", content=_lines(texts))] if any(texts) else []
    results = [block.result(place) for place, block in blocks if block.type == "tool_result"]
    return results if results and not any(texts) else [*results, Message(role="user", content=_lines(texts))]


def _texts(content: str | list[Part] | None, place: str, read: Callable[[Part, str], str] = Part.words) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [read(part, f"{place}[{index}]") for index, part in enumerate(content or ())]


def _lines(texts: list[str]) -> str:
    return "\n".join(filter(None, texts))
