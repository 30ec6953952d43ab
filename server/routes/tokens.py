"""The tokenizer's routes. They need no worker."""

from typing import Any

from fastapi import Request, Response

from engine.errors import RequestError
from server.generation.chat import chat_text
from server.generation.conversation import Conversation
from server.generation.sampling import as_batch
from server.http.responses import Json
from server.http.route import Role, offloaded, routes_for, service_of
from server.limits import MAX_CHOICES, MAX_TEXT_CHARACTERS
from server.protocol.body import Body, Items
from server.protocol.constraints import OpenAIConstraintFields

routes = routes_for(Role.CLIENT)

MAX_TOKENS_TO_DECODE = 1 << 20  #: Tokens to detokenize


class TokenizeRequest(Conversation, OpenAIConstraintFields):
    """A schema is in chat's prompt when there are tools too."""

    model: str | None = None
    prompt: str | Items[str] | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[int] | Items[Items[int]]
    skip_special_tokens: bool | None = None


@routes.post("/tokenize")
@routes.post("/v1/tokenize")
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    """Gives the `tokens` of a `prompt`, or of chat's `messages`."""
    service = service_of(request)
    service.check_model_name(body.model)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("prompt", "and messages cannot both be given" if body.messages else "is required")
    tokenizer, limit = service.model.tokenizer, service.fleet.context_length
    longest = service.model.text_limit(service.context_length)

    def answer() -> Response:
        if body.prompt is None:
            texts = _within_limits([chat_text(service.model, body, body.constraints())], "messages", longest)
            batch = list(map(service.model.chat_encoder.encode, texts))
        else:
            texts = _within_limits([body.prompt] if isinstance(body.prompt, str) else body.prompt, "prompt", longest)
            batch = [tokenizer.encode(text, body.add_special_tokens is not False) for text in texts]
        if isinstance(body.prompt, list):
            return Json({"tokens": batch, "count": list(map(len, batch)), "max_model_len": limit})
        return Json({"tokens": batch[0], "count": len(batch[0]), "max_model_len": limit})

    return await offloaded(request, answer)


def _within_limits(texts: list[str], field: str, longest: int) -> list[str]:
    if len(texts) > MAX_CHOICES:
        raise RequestError(field, f"has {len(texts)} texts; the limit is {MAX_CHOICES}")
    if (length := sum(map(len, texts))) > MAX_TEXT_CHARACTERS:
        raise RequestError(field, f"has {length} characters in all; the limit is {MAX_TEXT_CHARACTERS}")
    if (length := max(map(len, texts), default=0)) > longest:
        raise RequestError(field, f"has a text of {length} characters; the limit is {longest}")
    return texts


@routes.post("/detokenize")
@routes.post("/v1/detokenize")
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    """Gives the text of `tokens`."""
    service = service_of(request)
    service.check_model_name(body.model)
    tokenizer = service.model.tokenizer
    size = max(tokenizer.size, service.model.config.vocab_size)
    batch, batched = as_batch(body.tokens)
    if len(batch) > MAX_CHOICES or sum(map(len, batch)) > MAX_TOKENS_TO_DECODE:
        raise RequestError("tokens", f"is past the limit of {MAX_TOKENS_TO_DECODE} tokens in {MAX_CHOICES} lists")

    def decode(ids: Any) -> str:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise RequestError("tokens", f"has token id {extreme}, outside the vocabulary (0 to {size - 1})")
        return tokenizer.decode(ids, bool(body.skip_special_tokens))

    texts = await offloaded(request, lambda: [decode(ids) for ids in batch])
    text = texts if batched else texts[0]
    return Json({"prompt": text, "text": text})  # vLLM's name for it, and SGLang's


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """Gives the named tokens and the chat template."""
    model = service_of(request).model
    named = model.tokenizer.named_tokens
    return Json(
        {
            **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
            **named,
            **{f"{name}_id": model.tokenizer.named_id(name) for name in named},
            "vocab_size": model.tokenizer.size,
            "chat_template": model.template.source if model.template else None,
        }
    )
