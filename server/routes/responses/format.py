"""Words a generation as a response and its events. A whole reply is what its stream would have ended with."""

import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any

from server.generation.choice import Choice, Delta, usage_of
from server.generation.sampling import TokenizedRequest
from server.http.responses import HttpError
from server.protocol.body import Body
from server.protocol.events import Arguments, CallStarted, End, Reasoning, Text
from server.routes.format import COMMENT, TypedFormat
from server.routes.responses.output import CALLS, Fields, MessageItem, OutputItem, ReasoningItem, Told
from server.routes.responses.request import ResponsesRequest
from server.routes.responses.tools import Toolbox


class ResponsesFormat(TypedFormat):
    heartbeat = COMMENT  # an event would need a sequence number

    def __init__(
        self,
        id: str,
        created: int,
        model: str,
        body: ResponsesRequest,
        req: TokenizedRequest,
        toolbox: Toolbox,
        on_end: Callable[[Fields], Awaitable[object]],
    ) -> None:
        """`on_end` is given the response before the client is, and may amend it."""
        self._id, self._toolbox, self._on_end = id, toolbox, on_end
        self._is_packed = "reasoning.encrypted_content" in (body.include or ())
        self._begun = _begun(id, created, model, body, req)
        self._numbers = itertools.count()
        self._output: list[Fields] = []
        self._open: OutputItem | None = None
        self._events: list[Fields] = []
        self._ended: Fields = {}

    def whole(self, deltas: list[Delta]) -> Any:
        self.events(deltas[0])
        return self._ended

    async def conclude(self) -> None:
        await self._on_end(self._ended)

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        for status in ("created", "in_progress"):
            self._emit(status, {"response": self._begun})
        return self._taken()

    def events(self, delta: Delta) -> list[Fields]:
        for event in delta.events:
            match event:
                case Text() if not isinstance(self._open, MessageItem):
                    self._begin(MessageItem())
                case Reasoning() if not isinstance(self._open, ReasoningItem):
                    self._begin(ReasoningItem(self._is_packed))
                case CallStarted(name=name):
                    offered = self._toolbox.offered[name]
                    self._begin(CALLS[offered.tool.type](event, offered))
                case End(reason=reason):
                    self._end(reason, delta.choice)
            if isinstance(event, Text | Reasoning | Arguments) and self._open:
                self._tell(self._open.add(event.text))
        return self._taken()

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        self._emit(self._ended["status"], {"response": self._ended})
        return self._taken()

    def renumber(self, count: int) -> None:
        self._numbers = itertools.count(count)

    def disown(self) -> None:
        self._output, self._open = [], None

    def failure_events(self, error: HttpError) -> list[Any]:
        """The open item is never said to be done, or a client might run half of a call."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._emit("failed", {"response": self._begun | self._failure(code, str(error))})
        return self._taken()

    def _begin(self, item: OutputItem) -> None:
        self._close("completed")
        self._open = item
        self._emit("output_item.added", {"output_index": len(self._output), "item": self._item(item, "in_progress")})
        self._tell(item.begin())

    def _close(self, status: str) -> None:
        if item := self._open:
            self._tell(item.end())
            self._emit(
                "output_item.done", {"output_index": len(self._output), "item": (it := self._item(item, status))}
            )
            self._output.append(it)
            self._open = None

    def _end(self, reason: str, choice: Choice) -> None:
        if reason == "abort":
            ending = self._failure("server_error", "the request was aborted")
        elif reason == "length":
            self._close("incomplete")
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            if self._open is None or isinstance(self._open, ReasoningItem):  # clients look for an answer
                self._begin(item := MessageItem())
                item.add("")
            self._close("completed")
            ending = {"status": "completed", "completed_at": int(time.time())}
        self._ended = self._begun | {"output": self._output, "usage": _usage(choice)} | ending

    def _failure(self, code: str, message: str) -> Fields:
        output = self._output + ([self._item(self._open, "incomplete")] if self._open else [])
        return {"status": "failed", "error": {"code": code, "message": message}, "output": output}

    def _item(self, item: OutputItem, status: str) -> Fields:
        return {"id": self._item_id(item), **item.fields(), "status": status}

    def _item_id(self, item: OutputItem) -> str:
        return f"{item.prefix}_{self._id.removeprefix('resp_')}_{len(self._output)}"

    def _tell(self, told: Told) -> None:
        assert self._open
        for type, fields in told:
            self._emit(type, {"item_id": self._item_id(self._open), "output_index": len(self._output), **fields})

    def _emit(self, type: str, fields: Fields) -> None:
        self._events.append({"type": f"response.{type}", "sequence_number": next(self._numbers), **fields})

    def _taken(self) -> list[Fields]:
        events, self._events = self._events, []
        return events


def place_of(item_id: str) -> tuple[str, int] | None:
    """The response that an output item is in, and its index there."""
    match item_id.split("_", 2):
        case [_, response, index] if index.isdecimal() and len(index) < 10:
            return f"resp_{response}", int(index)
    return None


def _begun(id: str, created: int, model: str, body: ResponsesRequest, req: TokenizedRequest) -> Fields:
    format = _given(body.text.format) if body.text and body.text.format else {"type": "text"}
    choice = _given(body.tool_choice) if isinstance(body.tool_choice, Body) else body.tool_choice
    return {
        "id": id,
        "object": "response",
        "created_at": created,
        "model": model,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store is not False,
        "metadata": body.metadata or {},
        "tools": [_given(tool) for tool in body.tools or () if tool.is_callable or tool.type == "namespace"],
        "tool_choice": choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": {"name": "response"} | format if format["type"] == "json_schema" else format},
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
        "max_output_tokens": body.max_output_tokens,
        "truncation": "disabled",
        "temperature": req.params.temperature,
        "top_p": req.params.top_p,
        "seed": req.params.seed,
    }


def _given(part: Body) -> Fields:
    return part.model_dump(by_alias=True, exclude_none=True)


def _usage(choice: Choice) -> Fields:
    usage = usage_of([choice])
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
