"""What OpenAI's chat and text completions have in common."""

import math
import secrets
from collections.abc import Callable
from typing import Any

from engine.errors import RequestError
from server.generation.choice import Choice, Delta, usage_of
from server.generation.sampling import SamplingFields, TokenizedRequest
from server.http.responses import encode_json
from server.model import ServedModel
from server.protocol.body import Body, Integer, Name
from server.protocol.constraints import OpenAIConstraintFields
from server.protocol.events import End, Reasoning, Text
from server.routes.format import Format
from server.routes.origin import Origin
from server.routes.routed_experts import as_int32, with_experts

SPELLING = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}

_GAP = secrets.token_hex(16)  # stands for a chunk's text, and no client can put it in a `rid`


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(OpenAIConstraintFields, SamplingFields):
    harmless = frozenset(
        {
            "user",
            "metadata",
            "safety_identifier",
            "service_tier",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "prediction",  # only a hint for speed
            "parallel_tool_calls",
        }
    )
    lacking = {
        "tools": (),
        "tool_choice": ("none", "auto"),
        "functions": (),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "audio": (),
        "moderation": (),
        "web_search_options": (),
        "store": (),
        "suffix": (),
    }
    on_if_object = frozenset({"web_search_options"})

    model: str | None = None
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    seed: Integer | None = None
    best_of: Integer | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    rid: Name | None = None
    request_id: Name | None = None  # vLLM's, which follows the prefix
    cache_salt: Name | None = None
    return_token_ids: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: Integer | None = None

    def token_limit(self, default: int | None = None) -> int | None:
        return next((each for each in (self.max_completion_tokens, self.max_tokens) if each is not None), default)

    def refuse_unsupported(self, path: str = "") -> None:
        super().refuse_unsupported(path)
        if self.best_of not in (None, 0, 1, self.n):
            raise RequestError("best_of", "is not supported, unless it equals n")

    def ask_for_experts(
        self, reqs: list[TokenizedRequest], model: ServedModel, in_meta_info: bool = False
    ) -> list[TokenizedRequest]:
        if not self.return_routed_experts:
            return reqs
        if len(reqs) > 1 and not in_meta_info:
            problem = "fills sglext, which has room for one choice; use chat's return_meta_info, or /generate"
            raise RequestError("return_routed_experts", problem)
        return with_experts(reqs, model, self.routed_experts_start_len)

    def new_id(self, prefix: str, origin: Origin) -> str:
        return self.rid or f"{prefix}-{self.request_id or origin.id()}"


class OpenAIFormat(Format):
    whole_object: str
    chunk_object: str
    token_id_fields: tuple[str, ...] = ("token_ids",)

    def __init__(self, model: ServedModel, request: OpenAIRequest, id: str, created: int, with_logprobs: bool) -> None:
        self.tokenizer, self.routing = model.tokenizer, model.routing
        self.with_sglext = bool(request.return_routed_experts)
        self.label: Callable[[int], str] = id_label if request.return_tokens_as_token_ids else self.tokenizer.token_text
        self._header = {"id": id, "created": created, "model": request.adapter_name(model) or model.name}
        self._return_token_ids = request.return_token_ids
        self._return_prompt_ids = request.return_token_ids or request.return_prompt_token_ids
        options = request.stream_options or StreamOptions()
        self._final_usage = options.include_usage
        self._running_usage = options.continuous_usage_stats
        self._has_only_text = not (with_logprobs or self._return_token_ids or self._running_usage)
        self._molds: dict[tuple[int, type], tuple[bytes, bytes, bytes]] = {}  # by choice and kind of text

    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        """The route's own fields of a choice."""
        raise NotImplementedError

    def whole(self, deltas: list[Delta]) -> Any:
        entries, choices = [self._entry(delta, streamed=False) for delta in deltas], [each.choice for each in deltas]
        reply = self._envelope(self.whole_object, choices[0], entries) | {"usage": usage_fields(choices)}
        return reply | self._sglext(choices[0])

    def event(self, delta: Delta) -> Any:
        return self.chunk(delta.choice, self._entry(delta, streamed=True))

    def framed(self, delta: Delta) -> list[bytes]:
        """Most of a choice's chunks differ only in their text, so the rest is worded once."""
        if self._has_only_text and delta.start and len(delta.events) == 1:
            event = delta.events[0]
            if type(event) is Text or type(event) is Reasoning:
                if not (mold := self._molds.get(key := (delta.choice.index, type(event)))):
                    (frame,) = super().framed(Delta(delta.choice, delta.start, [], _GAP, [type(event)(_GAP)]))
                    mold = self._molds[key] = frame.rpartition(encode_json(_GAP))
                if mold[1]:  # or the text is not shown
                    return [mold[0] + encode_json(event.text) + mold[2]]
        return super().framed(delta)

    def chunk(self, choice: Choice, entry: dict[str, Any]) -> Any:
        chunk = self._envelope(self.chunk_object, choice, [entry])
        if self._running_usage:
            chunk["usage"] = usage_fields([choice])
        elif self._final_usage:
            chunk["usage"] = None
        return chunk

    def closing_events(self, choices: list[Choice]) -> list[Any]:
        closing = self._sglext(choices[0]), self._final_usage and {"usage": usage_fields(choices)}
        return [self._envelope(self.chunk_object, choices[0], []) | fields for fields in closing if fields]

    def _sglext(self, choice: Choice) -> dict[str, Any]:
        return {"sglext": fields} if self.with_sglext and (fields := as_int32(choice, self.routing)) else {}

    def _envelope(self, kind: str, choice: Choice, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._header, "object": kind, "seed": choice.req.params.seed, "choices": entries}

    def _entry(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        choice = delta.choice
        entry = {"index": choice.index, **self.content(delta, streamed), "finish_reason": None}
        if delta.events and type(end := delta.events[-1]) is End:
            entry |= {"finish_reason": end.reason, "matched_stop": end.matched}
        if self._return_token_ids:
            entry |= {name: [token.id for token in delta.tokens] for name in self.token_id_fields}
        if self._return_prompt_ids and delta.start == 0:
            entry["prompt_token_ids"] = choice.req.prompt
        return entry


def usage_fields(choices: list[Choice]) -> dict[str, Any]:
    usage = usage_of(choices)
    fields = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens is not None:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields


def id_label(id: int) -> str:
    """How vLLM names a token in a logprob row, since two tokens may have one text."""
    return f"token_id:{id}"


def finite(logprob: float) -> float:
    """OpenAI's clients need a number, and its API uses this one for a token that cannot occur."""
    return logprob if math.isfinite(logprob) else -9999.0
