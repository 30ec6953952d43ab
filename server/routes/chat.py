"""POST /v1/chat/completions"""

from typing import Any

from fastapi import Request, Response

from engine.errors import RequestError
from engine.request import Token
from server.errors import spelled
from server.generation.chat import chat_requests
from server.generation.choice import Choice, Delta
from server.generation.conversation import Conversation
from server.generation.sampling import TokenizedRequest
from server.http.route import Role, offloaded, routes_for, service_of
from server.model import ServedModel
from server.protocol.body import Integer, Items, OrEmpty
from server.protocol.events import Call, Output
from server.routes.meta_info import meta_info
from server.routes.openai import SPELLING, OpenAIFormat, OpenAIRequest, finite
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.routes.routed_experts import as_int32
from server.routes.token_rows import MaskLogprobs, TokenRows, Wanted
from server.tools.parser import ReplyParser

routes = routes_for(Role.GENERATION)


class ChatRequest(OpenAIRequest, Conversation):
    harmless = OpenAIRequest.harmless | {"stream_reasoning"}

    input_ids: Items[int] | None = None  # used instead of the messages
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    separate_reasoning: bool | None = None
    include_reasoning: bool | None = None
    return_meta_info: bool | None = None
    return_sampling_mask: bool | None = None
    sampling_logprobs_mode: OrEmpty[MaskLogprobs] = None

    @property
    def wanted(self) -> Wanted:
        masks = (self.sampling_logprobs_mode or "selected") if self.return_sampling_mask else None
        return Wanted(logprobs=bool(self.logprobs), masks=masks)

    def prepare(self, model: ServedModel, id: str, context_length: int) -> list[TokenizedRequest]:
        return chat_requests(
            model,
            conversation=self,
            sampling=self,
            context_length=context_length,
            input_ids=self.input_ids,
            separate_reasoning=self.separate_reasoning is not False,
            min_new_tokens=self.min_tokens,
            id=id,
            cache_salt=self.cache_salt,
            with_logprobs=bool(self.logprobs),
            max_new_tokens=self.token_limit(),
            seed=self.seed,
            top_logprobs=self.top_logprobs,
            mask=self.wanted.mask,
        )


@routes.post("/v1/chat/completions")
async def chat_completions(request: Request, body: ChatRequest) -> Response:
    """Answers a conversation, as OpenAI does."""
    service = service_of(request)
    service.check_model_name(body.model)
    service.check_choice_count(body.n or 1, "n")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    if body.return_sampling_mask and not body.return_meta_info:
        raise RequestError("return_sampling_mask", "needs return_meta_info to be true")
    origin = Origin.of(request, body, body.stream)
    origin.pin(body)
    id, context_length = body.new_id("chatcmpl", origin), service.context_length
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    spelling = SPELLING | {"prompt": "input_ids" if body.input_ids else "messages", "max_new_tokens": limit_field}
    with spelled(spelling):
        reqs = await offloaded(request, lambda: body.prepare(service.model, id, context_length))
    reqs = body.ask_for_experts(reqs, service.model, bool(body.return_meta_info))
    return Reply(request, origin, reqs, ChatFormat(service.model, body, id, origin.created), spelling)


class ChatFormat(OpenAIFormat):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    token_id_fields = ("token_ids", "response_token_ids")  # vLLM's name, and SGLang's

    def __init__(self, model: ServedModel, request: ChatRequest, id: str, created: int) -> None:
        super().__init__(model, request, id, created, bool(request.logprobs))
        self._introduced = False
        self._wanted = request.wanted
        self._with_meta_info = request.return_meta_info
        self.with_sglext &= not request.return_meta_info
        self._with_reasoning = request.include_reasoning is not False

    def opening_events(self, choices: list[Choice]) -> list[Any]:
        """The openai package's stream helper needs the choices to appear in order."""
        if len(choices) == 1:  # an empty first chunk would be taken for the first token
            return []
        self._introduced = True
        delta = {"role": "assistant", "content": self._no_content(choices[0])}
        entry = {"delta": delta, "logprobs": self._logprobs([]), "finish_reason": None}
        return [self.chunk(choice, {"index": choice.index, **entry}) for choice in choices]

    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        choice = delta.choice
        message = self._parsed(delta, choice.req.parser, streamed) if choice.req.parser else {"content": delta.text}
        if not streamed:
            message = {"role": "assistant", **message, "refusal": None}
        elif delta.start == 0 and not self._introduced:
            message = {"role": "assistant", **message}
        content = {"delta" if streamed else "message": message, "logprobs": self._logprobs(delta.tokens)}
        if self._with_meta_info and choice.finish is not None:
            rows = TokenRows(self._wanted).fields(choice) | as_int32(choice, self.routing)
            content["meta_info"] = meta_info(choice) | rows
        return content

    def _no_content(self, choice: Choice) -> str | None:
        """A message of calls alone has null content, and its chunks must add up to that.

        SGLang's is empty instead. Trainers that ask for its `meta_info` count on that: miles refuses a null.
        """
        parser = choice.req.parser
        return None if parser and parser.expected.calls and not self._with_meta_info else ""

    def _parsed(self, delta: Delta, parser: ReplyParser, streamed: bool) -> dict[str, Any]:
        output, ends_without_calls = Output.of(delta.events), delta.choice.finish is not None and not parser.call_count
        empty = "" if ends_without_calls or output.content else self._no_content(delta.choice)
        message: dict[str, Any] = {"content": output.content or empty}
        if self._with_reasoning and (output.reasoning or (parser.expected.reasoning and not streamed)):
            message["reasoning_content"] = output.reasoning or None
        if output.calls:
            message["tool_calls"] = [_call(call, streamed) for call in output.calls]
        return message

    def _logprobs(self, tokens: list[Token]) -> dict[str, Any] | None:
        if not self._wanted.logprobs:
            return None
        rows = [
            self._row(token.id, token.logprob) | {"top_logprobs": [self._row(*each) for each in token.top]}
            for token in tokens
        ]
        return {"content": rows, "refusal": None}

    def _row(self, id: int, logprob: float) -> dict[str, Any]:
        return {"token": self.label(id), "logprob": finite(logprob), "bytes": list(self.tokenizer.token_bytes(id))}


def _call(call: Call, streamed: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"index": call.index} if streamed else {}
    if call.name is None:
        return entry | {"function": {"arguments": call.arguments}}
    return entry | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
