"""The tokenizer's routes. They need no worker."""

from fastapi import APIRouter, Request, Response

from engine.errors import RequestError
from server.body import Body, Items, read_body
from server.limits import MAX_CHOICES, MAX_TEXT_CHARACTERS
from server.responses import Json
from server.service import service_of

routes = APIRouter()


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | Items[str]
    add_special_tokens: bool | None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Items[int] | Items[Items[int]]
    skip_special_tokens: bool | None = None


@routes.post("/tokenize")
@routes.post("/v1/tokenize")
async def tokenize(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, TokenizeRequest)
    service.check_model_name(body.model)
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    size = sum(map(len, texts))
    if size > MAX_TEXT_CHARACTERS or len(texts) > MAX_CHOICES:
        raise RequestError("prompt", f"is past the limit of {MAX_TEXT_CHARACTERS} characters in {MAX_CHOICES} texts")
    encode, add_special_tokens = service.model.tokenizer.encode, body.add_special_tokens is not False
    batch = await service.model.offload(size, lambda: [encode(text, add_special_tokens) for text in texts])
    counts, limit = [len(tokens) for tokens in batch], service.router.context_length
    if isinstance(body.prompt, str):
        return Json({"tokens": batch[0], "count": counts[0], "max_model_len": limit})
    return Json({"tokens": batch, "count": counts, "max_model_len": limit})


@routes.post("/detokenize")
@routes.post("/v1/detokenize")
async def detokenize(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, DetokenizeRequest)
    service.check_model_name(body.model)
    tokenizer = service.model.tokenizer
    size = max(tokenizer.size, service.model.config.vocab_size)
    lists = [each for each in body.tokens if isinstance(each, list)]
    batch = lists or [[each for each in body.tokens if isinstance(each, int)]]

    def decode(ids: list[int]) -> str:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < size:
                raise RequestError("tokens", f"has token id {extreme}, outside the vocabulary (0 to {size - 1})")
        return tokenizer.decode(ids, bool(body.skip_special_tokens))

    texts = await service.model.offload(len(batch) + sum(map(len, batch)), lambda: [decode(ids) for ids in batch])
    text = texts if lists else texts[0]
    return Json({"prompt": text, "text": text})  # vLLM's name for it, and SGLang's


@routes.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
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
