"""POST /v1/chat/completions"""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from engine.errors import RequestError
from server.body import Body, Integer, Items, read_body
from server.choice import Choice, Span
from server.model import ServedModel
from server.reply import Reply
from server.responses import spelled
from server.routes.meta_info import meta_info, output_logprobs
from server.routes.openai import SPELLING, OpenAIFormat, OpenAIRequest, finite
from server.service import Service, service_of

routes = APIRouter()


class ContentPart(Body):
    harmless = frozenset({"cache_control"})
    lacking = {"image_url": (), "video_url": (), "input_audio": (), "file": ()}

    type: str
    text: str | None = None


class Message(Body):
    lacking = {"tool_calls": (), "function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def for_template(self, place: str) -> dict[str, Any]:
        content = self.content
        if content is None and self.role != "assistant":
            raise RequestError(f"{place}.content", "is required")
        if isinstance(content, list):
            for index, part in enumerate(content):
                if part.type != "text":
                    raise RequestError(f"{place}.content[{index}].type", f"{part.type[:64]!r} is not supported")
                if part.text is None:
                    raise RequestError(f"{place}.content[{index}].text", "is required")
            content = "".join(part.text or "" for part in content)
        return {name: value for name, value in self.__dict__.items() if value is not None} | {"content": content or ""}


class ChatRequest(OpenAIRequest):
    messages: Items[Message] | None = None
    input_ids: Items[int] | None = None  # used instead of the messages
    max_completion_tokens: Integer | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_meta_info: bool | None = None


@routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, ChatRequest)
    service.check_model_name(body.model)
    service.check_choice_count(body.n or 1, "n")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    format = ChatFormat(service.model, body)
    limit_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    spelling = SPELLING | {"prompt": "input_ids" if body.input_ids else "messages", "max_new_tokens": limit_field}
    with spelled(spelling):
        prompt = body.input_ids or await _prompt(service, body)
    jobs = body.jobs(
        service.model,
        format.id,
        prompt,
        body.cache_salt,
        max_new_tokens=getattr(body, limit_field),
        min_new_tokens=body.min_tokens,
        seed=body.seed,
        top_logprobs=body.top_logprobs,
        **service.model.chat_defaults,
    )
    return Reply(service, jobs, format, bool(body.stream), spelling)


async def _prompt(service: Service, body: ChatRequest) -> list[int]:
    model, template, context_length = service.model, service.model.template, service.router.context_length
    if not body.messages:
        raise RequestError("messages", "must hold at least one message")
    if template is None:
        raise RequestError("messages", "need a chat template, and this model has none: start with --chat-template")
    messages = [message.for_template(f"messages[{index}]") for index, message in enumerate(body.messages)]

    def render_and_encode() -> list[int]:
        if body.continue_final_message:
            text = template.render_unfinished(messages, body.chat_template_kwargs or {})
        else:
            text = template.render(messages, body.add_generation_prompt is not False, body.chat_template_kwargs or {})
        return model.encode_prompt(text, context_length, add_special_tokens=False)  # the template writes its own

    return await model.offload(sum(len(message["content"]) + 32 for message in messages), render_and_encode)


class ChatFormat(OpenAIFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        super().__init__(model, request)
        self._with_logprobs = request.logprobs
        self._with_meta_info = request.return_meta_info

    def content(self, choice: Choice, span: Span, streamed: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": span.text} if span.start == 0 else {"content": span.text}
        content: dict[str, Any] = {"delta" if streamed else "message": message, "logprobs": None}
        if self._with_logprobs:
            rows = [
                self._row(token.id, token.logprob) | {"top_logprobs": [self._row(*each) for each in token.top]}
                for token in span.tokens
            ]
            content["logprobs"] = {"content": rows, "refusal": None}
        if self._with_meta_info and choice.finish is not None:
            content["meta_info"] = meta_info(choice)
            if self._with_logprobs:
                content["meta_info"] |= output_logprobs(choice.tokens, None)
        return content

    def _row(self, id: int, logprob: float) -> dict[str, Any]:
        tokenizer = self.tokenizer
        return {"token": tokenizer.token_text(id), "logprob": finite(logprob), "bytes": list(tokenizer.token_bytes(id))}
