"""Output items. Each grows by pieces of text, and tells of that in its own events."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from server.protocol.events import CallStarted
from server.routes.responses.items import packed
from server.routes.responses.tools import Offered

Fields = dict[str, Any]
Told = list[tuple[str, Fields]]  # events: their types after "response.", and their own fields


class OutputItem:
    prefix: str  # of its id

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def begin(self) -> Told:
        return []

    def add(self, text: str) -> Told:
        self._pieces.append(text)
        return self.grown(text)

    def grown(self, piece: str) -> Told:
        return []

    def end(self) -> Told:
        return []

    def fields(self) -> Fields:
        """So far."""
        raise NotImplementedError

    @property
    def text(self) -> str:
        return "".join(self._pieces)


class _WithPart(OutputItem):
    part_type: str
    part_fields: Fields = {}
    event_fields: Fields = {}

    def begin(self) -> Told:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def grown(self, piece: str) -> Told:
        return [(f"{self.part_type}.delta", {"content_index": 0, "delta": piece, **self.event_fields})]

    def end(self) -> Told:
        return [
            (f"{self.part_type}.done", {"content_index": 0, "text": self.text, **self.event_fields}),
            ("content_part.done", {"content_index": 0, "part": self._part()}),
        ]

    def _content(self) -> list[Fields]:
        return [self._part()] if self._pieces else []

    def _part(self) -> Fields:
        return {"type": self.part_type, "text": self.text, **self.part_fields}


class MessageItem(_WithPart):
    prefix, part_type = "msg", "output_text"
    part_fields = {"annotations": [], "logprobs": []}
    event_fields = {"logprobs": []}

    def fields(self) -> Fields:
        return {"type": "message", "role": "assistant", "content": self._content()}


class ReasoningItem(_WithPart):
    prefix, part_type = "rs", "reasoning_text"

    def __init__(self, is_packed: bool) -> None:
        super().__init__()
        self._is_packed = is_packed

    def fields(self) -> Fields:
        more = {"encrypted_content": packed(self.text)} if self._is_packed and self._pieces else {}
        return {"type": "reasoning", "summary": [], "content": self._content(), **more}


class _Call(OutputItem):
    def __init__(self, call: CallStarted, offered: Offered) -> None:
        super().__init__()
        self._call_id = call.id
        self._names = {"name": offered.tool.name} | ({"namespace": offered.namespace.name} if offered.namespace else {})

    def _arguments(self) -> Fields:
        """Nothing unless they are whole: half of a command may be another command."""
        with suppress(ValueError):
            if isinstance(found := from_json(self.text, allow_inf_nan=False), dict):
                return found
        return {}


class FunctionCall(_Call):
    prefix = "fc"

    def grown(self, piece: str) -> Told:
        return [("function_call_arguments.delta", {"delta": piece})]

    def end(self) -> Told:
        return [("function_call_arguments.done", {"name": self._names["name"], "arguments": self.text})]

    def fields(self) -> Fields:
        return {"type": "function_call", "call_id": self._call_id, **self._names, "arguments": self.text}


class CustomCall(_Call):
    """The model writes the input as a JSON string, so it is told in one piece."""

    prefix = "ctc"

    def end(self) -> Told:
        text = self._input()
        return [("custom_tool_call_input.delta", {"delta": text}), ("custom_tool_call_input.done", {"input": text})]

    def fields(self) -> Fields:
        return {"type": "custom_tool_call", "call_id": self._call_id, **self._names, "input": self._input()}

    def _input(self) -> str:
        """If the model wrote other or broken arguments, the tool gets those and can say what is wrong."""
        return text if isinstance(text := self._arguments().get("input"), str) else self.text


class SearchCall(_Call):
    prefix = "tsc"

    def fields(self) -> Fields:
        kind = {"type": "tool_search_call", "execution": "client"}
        return kind | {"call_id": self._call_id, "arguments": self._arguments()}


CALLS: dict[str, type[_Call]] = {"function": FunctionCall, "custom": CustomCall, "tool_search": SearchCall}
