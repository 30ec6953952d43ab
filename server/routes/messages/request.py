"""The fields of a Messages request, and the conversation that they describe."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from engine.errors import RequestError
from server.generation.chat import chat_requests
from server.generation.conversation import MAX_MESSAGES, Conversation, Effort, HistoryItem, nearest_effort
from server.generation.sampling import SamplingFields, TokenizedRequest
from server.model import ServedModel
from server.protocol.body import Body, Integer, Items, Name, OrEmpty
from server.protocol.constraints import Constraint
from server.routes.messages.history import Part, Turn, messages_of
from server.tools.fields import MAX_TOOLS, Function, Tool, ToolChoice

ANTHROPIC_PREFIX = "claude"
_SPELLING = {
    "prompt": "messages",
    "max_new_tokens": "max_tokens",
    "stop": "stop_sequences",
    "continue_final_message": "messages",
    "tool_choice.function.name": "tool_choice.name",
}


class ToolDefinition(Body):
    harmless = frozenset({"cache_control", "defer_loading"})
    lacking = {"allowed_callers": (["direct"],)}

    type: str | None = None
    name: str = ""  # a set of server tools has none, and is refused by its type
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        if self.type and self.type != "custom":
            raise RequestError(f"{path}type", f"{self.type[:64]!r} is not supported: define the tool by input_schema")
        super().refuse_unsupported(path)

    def tool(self) -> Tool:
        examples = [f"Example input: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join([self.description or "", *examples]) if examples else self.description
        return Tool(
            function=Function(name=self.name, description=description, parameters=self.input_schema, strict=self.strict)
        )


class ToolUse(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> Literal["auto", "required", "none"] | ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise RequestError("tool_choice.name", "is required")
        return ToolChoice(function=Function(name=self.name))


class Thinking(Body):
    harmless = frozenset({"budget_tokens", "display", "block_binding"})  # a budget is only a target for Anthropic too

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    harmless = frozenset({"task_budget"})

    effort: OrEmpty[Effort] = None
    format: OrEmpty[OutputFormat] = None


class ContextEdit(HistoryItem):
    type: str

    def refuse_unsupported(self, path: str = "") -> None:
        if not self.type.startswith("clear_thinking"):  # the chat template decides which thinking the model sees again
            raise RequestError(f"{path}type", f"{self.type[:64]!r} is not supported")


class ContextManagement(Body):
    edits: Items[ContextEdit] | None = None


class PromptFields(Body):
    """All that counting tokens takes."""

    harmless = frozenset(
        {
            "anthropic_beta",
            "anthropic_version",
            "betas",
            "billing_policy",
            "cache_control",
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",
            "inference_geo",
            "metadata",
            "server_timeout_minutes",
            "service_tier",
            "speed",
        }
    )
    lacking = dict.fromkeys(("compaction", "container", "mcp_servers", "resumption", "thread"), ())

    model: str | None = None
    system: str | Items[Part] | None = None
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Items[ToolDefinition] | None = None
    tool_choice: OrEmpty[ToolUse] = None
    thinking: OrEmpty[Thinking] = None
    output_config: OutputConfig | None = None
    output_format: OrEmpty[OutputFormat] = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def model_name(self) -> str | None:
        """Claude Code names several of Anthropic's models, whichever one its user has set."""
        return None if (self.model or "").startswith(ANTHROPIC_PREFIX) else self.model

    def spelling(self) -> dict[str, str]:
        return _SPELLING | {
            f"tools[{index}].function.{theirs}": f"tools[{index}].{ours}"
            for index in range(min(len(self.tools or ()), MAX_TOOLS))
            for theirs, ours in (("name", "name"), ("parameters", "input_schema"))
        }

    def formats(self) -> list[Constraint]:
        config = self.output_config or OutputConfig()
        given = {"output_config.format": config.format, "output_format": self.output_format}
        return [Constraint(field, "json_schema", each.definition) for field, each in given.items() if each]

    def conversation(self, model: ServedModel) -> Conversation:
        messages = messages_of(self.system, self.messages, model.dialect.keeps_later_system)
        is_prefilled = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefilled and not messages[-1].content:
            messages, is_prefilled = messages[:-1], False
        use = self.tool_choice or ToolUse(type="auto")
        return Conversation(
            messages=messages,
            tools=[each.tool() for each in self.tools or ()],
            tool_choice=use.choice(),
            parallel_tool_calls=not use.disable_parallel_tool_use,
            reasoning_effort=nearest_effort(model, self._effort()),
            continue_final_message=is_prefilled,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _effort(self) -> Effort | None:
        effort = self.output_config.effort if self.output_config else None
        if self.thinking is None:
            return effort
        return "none" if self.thinking.type == "disabled" else effort or "medium"


class MessagesRequest(PromptFields, SamplingFields):
    harmless = PromptFields.harmless | SamplingFields.harmless
    lacking = PromptFields.lacking | SamplingFields.lacking

    max_tokens: Integer | None = None
    stop_sequences: Items[str] | None = None
    stream: bool | None = None
    seed: Integer | None = None
    rid: Name | None = None
    cache_salt: Name | None = None

    def refuse_unsupported(self, path: str = "") -> None:
        super().refuse_unsupported(path)
        if self.stop:
            raise RequestError("stop", "is not supported; did you mean stop_sequences?")
        if self.n not in (None, 1):
            raise RequestError("n", "is not supported: a reply is one message")

    def constraints(self) -> list[Constraint]:
        return self.formats() + super().constraints()

    def eager_tools(self) -> frozenset[str]:
        """Those whose input can be streamed as it comes: a grammar keeps it JSON, or the client takes it as it is."""
        is_forced = self.tool_choice and self.tool_choice.type in ("any", "tool")
        return frozenset(
            each.name for each in self.tools or () if is_forced or each.strict or each.eager_input_streaming
        )

    def prepare(self, model: ServedModel, id: str, context_length: int) -> list[TokenizedRequest]:
        conversation = self.conversation(model)
        if conversation.continue_final_message and (formats := self.formats()):
            raise RequestError(formats[0].field, "cannot go with a last message from the assistant")
        return chat_requests(
            model,
            conversation,
            self.model_copy(update={"stop": self.stop_sequences}),
            context_length,
            id=id,
            cache_salt=self.cache_salt,
            max_new_tokens=self.max_tokens,
            seed=self.seed,
        )
