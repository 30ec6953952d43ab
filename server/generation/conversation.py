"""A conversation, in the shape that chat templates take, and the prompt that it makes. Every API translates to it."""

from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, get_args

import msgspec
from pydantic import Field

from engine.errors import RequestError
from server.model import ServedModel
from server.protocol.body import Body, Items, OrEmpty
from server.tools.fields import Offer, Tool, ToolChoice, offer_of
from server.tools.history import text_of

MAX_MESSAGES = 16384  #: Messages
# The model chose to call the tool. A refusal would end an agent's work, since its history keeps the result.
UNSEEN_RESULT = "[The tool gave an image or a file, which this model cannot see.]"

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class HistoryItem(Body):
    """Clients send their history back with whatever they keep in it, so only a feature that we lack is refused."""

    @cached_property
    def harmless(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self.model_extra or ()).difference(self.lacking)

    def required(self, name: str, place: str) -> Any:
        if (value := getattr(self, name)) is None:
            raise RequestError(f"{place}.{name}", "is required")
        return value


class ContentPart(HistoryItem):
    lacking = {"image_url": (), "video_url": (), "input_audio": (), "file": ()}
    text_types: ClassVar[tuple[str, ...]] = ("text",)

    type: str
    text: str | None = None
    refusal: str | None = None

    def words(self, place: str) -> str:
        if self.type not in (*self.text_types, "refusal"):
            raise RequestError(f"{place}.type", f"{self.type[:64]!r} is not supported")
        return self.required("refusal" if self.type == "refusal" else "text", place)


class CalledFunction(HistoryItem):
    name: str
    arguments: str | dict[str, Any] | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates expect an object. Arguments that were cut off stay a string, so the conversation can go on."""
        arguments = self.arguments or {}
        try:
            arguments = msgspec.json.decode(arguments, type=dict) if isinstance(arguments, str) else arguments
        except msgspec.DecodeError:
            arguments = self.arguments or ""
        return {"name": self.name, "arguments": arguments}


class ToolCall(HistoryItem):
    id: str | None = None
    type: OrEmpty[Literal["function"]] = None
    function: CalledFunction


class Message(HistoryItem):
    # Ollama's `images`, and the names under which other APIs take `continue_final_message`
    lacking = {"function_call": (), "audio": (), "images": (), "prefix": (), "partial": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it

    def for_template(self, place: str) -> dict[str, Any]:
        content: Any = self.content
        extra = self.model_extra or {}
        # Its words may be under a key that we ignore.
        is_bare = self.model_fields_set - extra.keys() <= {"role", "name"}
        if content is None and (self.role != "assistant" or (is_bare and any(extra.values()))):
            raise RequestError(f"{place}.content", "is required")
        if self.tool_calls and self.role != "assistant":
            raise RequestError(f"{place}.tool_calls", "can only be in an assistant's message")
        if isinstance(content, list):
            texts = (part.words(f"{place}.content[{index}]") for index, part in enumerate(content))
            content = [{"type": "text", "text": text} for text in texts if text]
        calls = [
            {"id": call.id or "", "type": "function", "function": call.function.for_template()}
            for call in self.tool_calls or ()
        ]
        message = {
            **extra,  # the dialect drops those that the template has no use for
            "role": self.role,
            "content": content or self.refusal or "",
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning or self.reasoning_content,
        }
        return {name: value for name, value in message.items() if value is not None}


class Conversation(Body):
    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)] | None = None
    tools: Items[Tool] | None = None
    tool_choice: OrEmpty[Literal["none", "auto", "required"] | ToolChoice] = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: OrEmpty[Effort] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def offer(self) -> Offer | None:
        return offer_of(self.tools or [], self.tool_choice, self.parallel_tool_calls is not False)

    def text(self, model: ServedModel, instruction: str = "") -> str:
        """The prompt, which knows what the template wrote. Encode it as it is: any edit would lose that."""
        if not self.messages:
            raise RequestError("messages", "must hold at least one message")
        if model.template is None:
            raise RequestError("messages", "need a chat template, and this model has none: start with --chat-template")
        tools = [tool.for_template() for tool in self.tools or ()] if self.offer() else []
        own = model.dialect.effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {})
        try:
            messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]
            messages = model.dialect.instructed(messages, instruction) if instruction else messages
            messages = [model.dialect.readable(message) for message in messages]
            if self.continue_final_message:
                messages[-1]["content"] = text_of(messages[-1])
            messages, variables = model.dialect.adapted(messages, tools)
        except RecursionError:
            raise RequestError("messages", "hold a tool call whose arguments are nested too deeply") from None
        if self.continue_final_message:
            return model.template.render_unfinished(messages, own | variables)
        return model.template.render(messages, self.add_generation_prompt is not False, own | variables)

    def begun(self) -> str:
        """The text that the reply goes on from."""
        is_continued = self.continue_final_message
        return text_of(self.messages[-1].for_template("messages")) if is_continued and self.messages else ""


def nearest_effort(model: ServedModel, effort: Effort | None) -> Effort | None:
    """The nearest that the model has. Agents send an effort whatever the model is."""
    efforts: tuple[Effort, ...] = get_args(Effort)
    if effort is None:
        return None
    for each in sorted(efforts, key=lambda each: abs(efforts.index(each) - efforts.index(effort))):
        with suppress(RequestError):
            model.dialect.effort_variables(each)
            return each
    return None
