"""What the library returns."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str | None  # in a stream, only a call's first piece has its id and name
    name: str | None
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Reply:
    """One sample of one prompt or, in a stream, what is new of it."""

    index: int  # among the call's replies: the first prompt's `n` samples, then the second's
    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; in a stream, None until the last piece
    reasoning: str
    tool_calls: list[ToolCall]
    seed: int
    weight_version: str
    top_logprobs: list[dict[int, float]] = field(repr=False)  # for each token, by id, if they were asked for
    prompt_token_ids: list[int] = field(repr=False)  # in a stream, only the first piece has these two
    prompt_logprobs: list[float] = field(repr=False)  # from the prompt's second token on, if they were asked for

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message
