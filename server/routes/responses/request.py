"""The body of POST /v1/responses, and the conversation that it makes."""

from typing import Annotated, Any, Literal

from pydantic import Field

from engine.errors import RequestError
from server.generation.chat import chat_requests
from server.generation.conversation import MAX_MESSAGES, Conversation, Effort, Message, nearest_effort
from server.generation.sampling import SamplingFields, TokenizedRequest
from server.model import ServedModel
from server.protocol.body import Body, Integer, Items, Name, OrEmpty
from server.protocol.constraints import ANY_OBJECT, Constraint
from server.routes.responses.items import Item, messages_of
from server.routes.responses.tools import Chosen, Declared, Toolbox

SPELLING = {
    "prompt": "input",
    "messages": "input",
    "max_new_tokens": "max_output_tokens",
    "tool_choice.function.name": "tool_choice.name",
    "tool_choice.allowed_tools.tools": "tool_choice.tools",
}


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is enforced strictly
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def constraints(self) -> list[Constraint]:
        if self.type == "json_schema" and self.definition is None:
            raise RequestError("text.format.schema", "is required")
        if self.type != "json_schema" and self.definition:
            raise RequestError("text.format.schema", "needs the type to be json_schema")
        schema = self.definition if self.type == "json_schema" else ANY_OBJECT
        return [] if self.type == "text" else [Constraint("text.format", "json_schema", schema or {})]


class TextConfig(Body):
    harmless = frozenset({"verbosity"})  # a hint, which Codex CLI sends unasked

    format: OrEmpty[TextFormat] = None


class ReasoningConfig(Body):
    harmless = frozenset({"summary", "generate_summary", "context"})  # the reasoning itself is given
    lacking = {"mode": ("standard",)}

    effort: OrEmpty[Effort] = None


class ResponsesRequest(SamplingFields):
    harmless = SamplingFields.harmless | {
        *("user", "safety_identifier", "service_tier", "storage_routing", "stream_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "max_tool_calls",  # it counts only those of hosted tools
    }
    lacking = SamplingFields.lacking | {
        "truncation": ("disabled",),
        **dict.fromkeys(
            ("background", "conversation", "prompt", "context_management", "moderation", "top_logprobs"), ()
        ),
    }

    model: str | None = None
    input: str | Annotated[Items[Item], Field(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool | None = None
    stream: bool | None = None
    tools: Items[Declared] | None = None
    tool_choice: OrEmpty[Literal["none", "auto", "required"] | Chosen] = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: Items[str] | None = None
    max_output_tokens: Integer | None = None
    metadata: dict[str, str] | None = None
    client_metadata: dict[str, Any] | None = None  # Codex CLI's
    seed: Integer | None = None
    rid: Name | None = None
    cache_salt: Name | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Item(role="user", content=self.input)]
        return self.input or []

    def refuse_unsupported(self, path: str = "") -> None:
        super().refuse_unsupported(path)
        if self.n not in (None, 1):
            raise RequestError("n", "must be 1: a response has one output")
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("include", "asks for logprobs, which are not supported: use /v1/chat/completions")

    def constraints(self) -> list[Constraint]:
        own = self.text.format.constraints() if self.text and self.text.format else []
        return own + super().constraints()

    def conversation(self, model: ServedModel, items: list[tuple[str, Item]]) -> tuple[Conversation, Toolbox]:
        """`items` are the earlier ones and its own, each with the field to blame for it."""
        toolbox = Toolbox(from_codex=self.client_metadata is not None)
        toolbox.add(self.tools or (), "tools")
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        messages += messages_of(items, toolbox)
        if len(messages) > MAX_MESSAGES:
            raise RequestError("input", f"makes {len(messages)} messages; the limit is {MAX_MESSAGES}")
        conversation = Conversation(
            messages=messages,
            tools=toolbox.for_chat(),
            tool_choice=self.tool_choice.for_chat() if isinstance(self.tool_choice, Chosen) else self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=nearest_effort(model, self.reasoning.effort if self.reasoning else None),
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return conversation, toolbox

    def prepare(
        self, model: ServedModel, conversation: Conversation, id: str, context_length: int
    ) -> list[TokenizedRequest]:
        return chat_requests(
            model,
            conversation,
            sampling=self,
            context_length=context_length,
            id=self.rid or id,
            cache_salt=self.cache_salt,
            max_new_tokens=self.max_output_tokens,
            seed=self.seed,
        )
