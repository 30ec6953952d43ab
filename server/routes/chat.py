"""POST /v1/chat/completions"""

import hashlib
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import PrivateAttr

from engine.errors import RequestError
from engine.request import Token
from server.generation.choice import Choice, Span
from server.generation.reply import Reply
from server.generation.sampling import TokenizedRequest
from server.model import ServedModel
from server.protocol.body import Integer, Items, OrEmpty, read_body
from server.protocol.constraints import Constraint
from server.protocol.responses import encode_json, spelled
from server.routes.conversation import Conversation, offloaded
from server.routes.meta_info import meta_info
from server.routes.openai import SPELLING, OpenAIFormat, OpenAIRequest, finite
from server.routes.token_rows import MaskLogprobs, TokenRows, Wanted
from server.service import service_of
from server.tools.grammar import reply_constraints
from server.tools.history import text_of
from server.tools.parser import Call, Expected, ReplyParser
from server.tools.preamble import ReasoningPreamble
from server.tools.repeats import UntilRepeat

routes = APIRouter()

_TAIL_TOKENS = 32  # enough to spell a reasoning marker and the whitespace after it


class ChatRequest(OpenAIRequest, Conversation):
    harmless = OpenAIRequest.harmless | {"stream_reasoning"}

    input_ids: Items[int] | None = None  # used instead of the messages
    max_completion_tokens: Integer | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    separate_reasoning: bool | None = None
    return_meta_info: bool | None = None
    return_sampling_mask: bool | None = None
    sampling_logprobs_mode: OrEmpty[MaskLogprobs] = None

    _for_whole_reply: list[Constraint] = PrivateAttr([])

    @property
    def limit_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"

    @property
    def wanted(self) -> Wanted:
        masks = (self.sampling_logprobs_mode or "selected") if self.return_sampling_mask else None
        return Wanted(logprobs=bool(self.logprobs), masks=masks)

    def constraints(self) -> list[Constraint]:
        return self._for_whole_reply

    def prepare(
        self, model: ServedModel, id: str, context_length: int | None
    ) -> tuple[list[TokenizedRequest], Expected]:
        offer, given = self.offer(), super().constraints()
        prompt = self.input_ids or model.encode_prompt(self.text(model), context_length, templated=True)
        expected = self._expected_reasoning(model, prompt)
        if offer:
            names = frozenset(function.name for function in offer.functions.values())
            constrained = any(each.kind != "structural_tag" for each in given)
            expected = replace(expected, calls=model.dialect.calls, names=names, calls_lead=constrained)
        marker_ids = model.tokenizer.special_ids_of(expected.markers)
        self._for_whole_reply = reply_constraints(given, expected, offer, marker_ids)
        recipe, preamble = self.recipe(model, self.min_tokens), None
        if expected.reasoning:
            preamble = partial(ReasoningPreamble, expected.reasoning, expected.opened, recipe.text.stop)
        text = replace(recipe.text, marker_ids=frozenset(marker_ids), preamble=preamble)
        reqs = replace(recipe, text=text).reqs(
            id,
            prompt,
            self.cache_salt,
            with_logprobs=bool(self.logprobs),
            max_new_tokens=getattr(self, self.limit_field),
            seed=self.seed,
            top_logprobs=self.top_logprobs,
            mask=self.wanted.mask,
            **model.chat_defaults,
        )
        if offer and offer.forced and not offer.single:
            reqs = [replace(req, detokenizer=UntilRepeat(model.tokenizer, text, prompt, expected)) for req in reqs]
        return reqs, expected

    def _expected_reasoning(self, model: ServedModel, prompt: list[int]) -> Expected:
        """The prompt's end says whether the reply is inside its reasoning, past it, or free to begin it."""
        if not (format := model.dialect.reasoning):
            return Expected()
        tail = model.tokenizer.decode(id for id in prompt[-_TAIL_TOKENS:] if 0 <= id < model.tokenizer.size).rstrip()
        continued = self.continue_final_message and not self.input_ids
        begun = text_of(self.messages[-1].for_template("messages")) if continued and self.messages else ""
        opened = tail.endswith(format.opener) or begun.rfind(format.opener) > begun.rfind(format.closer)
        if not opened and (begun or tail.endswith(format.closer)):
            return Expected()
        return Expected(format, opened, self.separate_reasoning is not False)


@routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    """Answers a conversation, as OpenAI does."""
    service, body = service_of(request), await read_body(request, ChatRequest)
    service.check_model_name(body.model)
    service.check_choice_count(body.n or 1, "n")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    if body.return_sampling_mask and not body.return_meta_info:
        raise RequestError("return_sampling_mask", "needs return_meta_info to be true")
    format, context_length = ChatFormat(service.model, body), service.fleet.context_length
    spelling = SPELLING | {"prompt": "input_ids" if body.input_ids else "messages", "max_new_tokens": body.limit_field}
    with spelled(spelling):
        reqs, format.expected = await offloaded(request, lambda: body.prepare(service.model, format.id, context_length))
    return Reply(service, reqs, format, bool(body.stream), spelling)


class ChatFormat(OpenAIFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    token_id_fields = ("token_ids", "response_token_ids")  # vLLM's name, and SGLang's

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        super().__init__(model, request)
        self.expected = Expected()
        self._parsers: dict[int, ReplyParser] = {}  # by choice
        self._id_hash: hashlib._Hash | None = None  # of the prompt, which may be long
        self._eos_ids = model.eos_ids
        self._introduced = False
        self._wanted = request.wanted
        self._with_meta_info = request.return_meta_info

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        """The openai package's stream helper needs the choices to appear in order."""
        if len(choices) == 1:  # an empty first chunk would be taken for the first token
            return []
        self._introduced = True
        delta = {"role": "assistant", "content": self._no_content}
        entry = {"delta": delta, "logprobs": self._logprobs([]), "finish_reason": None}
        return [self.chunk(choice, {"index": choice.index, **entry}) for choice in choices]

    def content(self, choice: Choice, span: Span, streamed: bool) -> dict[str, Any]:
        message = self._parsed(choice, span, streamed) if self.expected.markers else {"content": span.text}
        if not streamed:
            message = {"role": "assistant", **message, "refusal": None}
        elif span.start == 0 and not self._introduced:
            message = {"role": "assistant", **message}
        content = {"delta" if streamed else "message": message, "logprobs": self._logprobs(span.tokens)}
        if self._with_meta_info and choice.finish is not None:
            content["meta_info"] = meta_info(choice) | TokenRows(self._wanted).fields(choice)
        return content

    def finish_reason(self, choice: Choice) -> str | None:
        reason, parser = super().finish_reason(choice), self._parsers.get(choice.index)
        return "tool_calls" if reason == "stop" and parser and parser.call_count and parser.calls_are_whole else reason

    def usage(self, choices: list[Choice]) -> dict[str, Any]:
        if not self.expected.reasoning:
            return super().usage(choices)
        count = 0
        for choice in choices:
            end = self._parser(choice).reasoning_end
            count += len(choice.tokens) if end is None else bisect_left(choice.offsets, end)
        return super().usage(choices) | {"completion_tokens_details": {"reasoning_tokens": count}}

    @property
    def _no_content(self) -> str | None:
        """A message of calls alone has null content, and its chunks must add up to that.

        SGLang's is empty instead. Trainers that ask for its `meta_info` count on that: miles refuses a null.
        """
        return None if self.expected.calls and not self._with_meta_info else ""

    def _parser(self, choice: Choice) -> ReplyParser:
        if choice.index not in self._parsers:
            self._parsers[choice.index] = ReplyParser(self.expected)
        return self._parsers[choice.index]

    def _parsed(self, choice: Choice, span: Span, streamed: bool) -> dict[str, Any]:
        parser, last = self._parser(choice), choice.finish is not None
        delta = parser.feed(span.text, last, cut=choice.matched not in self._eos_ids)
        empty = "" if last and not parser.call_count else self._no_content
        message: dict[str, Any] = {"content": delta.content or empty}
        if delta.reasoning or (self.expected.reasoning and not streamed):
            message["reasoning_content"] = delta.reasoning or None
        if delta.calls:
            message["tool_calls"] = [self._call(choice.req, call, streamed) for call in delta.calls]
        return message

    def _call(self, req: TokenizedRequest, call: Call, streamed: bool) -> dict[str, Any]:
        entry: dict[str, Any] = {"index": call.index} if streamed else {}
        if call.name is None:
            return entry | {"function": {"arguments": call.arguments}}
        # An id comes from the request, so that a seed replays it with the rest of the reply.
        self._id_hash = self._id_hash or hashlib.sha256(b"[%b," % encode_json(req.prompt))
        digest = self._id_hash.copy()
        digest.update(b"%d,%d,%d]" % (req.params.seed, req.params.choice, call.index))
        function = {"name": call.name, "arguments": call.arguments}
        return entry | {"id": f"call_{digest.hexdigest()[:24]}", "type": "function", "function": function}

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any] | None:
        if not self._wanted.logprobs:
            return None
        rows = [
            self._row(token.id, token.logprob) | {"top_logprobs": [self._row(*each) for each in token.top]}
            for token in tokens
        ]
        return {"content": rows, "refusal": None}

    def _row(self, id: int, logprob: float) -> dict[str, Any]:
        tokenizer = self.tokenizer
        return {"token": tokenizer.token_text(id), "logprob": finite(logprob), "bytes": list(tokenizer.token_bytes(id))}
