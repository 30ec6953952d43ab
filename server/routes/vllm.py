"""POST /inference/v1/generate, vLLM's API of token ids, which trainers use."""

from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from msgspec import Raw

from engine.request import Token
from server.generation.choice import Choice, Delta
from server.generation.sampling import SamplingFields
from server.http.responses import encode_json
from server.http.route import Role, routes_for, service_of
from server.protocol.body import Body, Integer, Items, Name, Priority
from server.protocol.events import End
from server.routes.format import Format
from server.routes.openai import SPELLING, finite, id_label, usage_fields
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.routes.token_rows import MaskLogprobs, within_mask

routes = routes_for(Role.GENERATION)

_SPELLING = SPELLING | {"prompt": "token_ids", "top_logprobs": "logprobs"}


class TokensSampling(SamplingFields):
    harmless = frozenset({"output_kind", "detokenize"})  # `stream` decides the one, and a reply has no text

    max_tokens: Integer | None = None
    min_tokens: Integer | None = None
    seed: Integer | None = None
    logprobs: Integer | None = None  # how many alternatives to list
    return_sampling_mask: bool | None = None

    @property
    def mask(self) -> MaskLogprobs | None:
        """vLLM has a flag for this, and its clients send no field. Untruncated, a mask is the whole vocabulary."""
        truncates = (self.top_k or 0) > 0 or self.top_p not in (None, 1) or bool(self.min_p)
        if self.return_sampling_mask or (self.return_sampling_mask is None and truncates and self.temperature != 0):
            return "support" if self.logprobs else "selected"
        return None


class TokensRequest(Body):
    generates = True
    lacking = {"features": ()}

    token_ids: Items[int]
    sampling_params: TokensSampling | None = None
    model: str | None = None
    request_id: Name | None = None
    cache_salt: Name | None = None
    priority: Priority | None = None
    stream: bool | None = None


@routes.post("/inference/v1/generate")
async def generate_tokens(request: Request, body: TokensRequest) -> Response:
    """Continues token ids, as vLLM does."""
    service, sampling = service_of(request), body.sampling_params or TokensSampling()
    service.check_model_name(body.model)
    service.check_choice_count(sampling.n or 1, "n")
    origin = Origin.of(request, body, body.stream)
    id, with_logprobs = body.request_id or origin.id(), sampling.logprobs is not None
    recipe = sampling.recipe(service.model, sampling.min_tokens)
    reqs = replace(recipe, priority=body.priority or recipe.priority).reqs(
        id,
        body.token_ids,
        body.cache_salt,
        with_logprobs=with_logprobs,
        max_new_tokens=sampling.max_tokens,
        seed=origin.seed(sampling.seed),
        top_logprobs=sampling.logprobs,
        mask=sampling.mask,
    )
    return Reply(request, origin, reqs, TokensFormat(id), _SPELLING)


class TokensFormat(Format):
    def __init__(self, id: str) -> None:
        self._id = id
        self._masks: dict[int, list[Raw]] = {}  # by choice

    def note(self, choice: Choice) -> None:
        masks = self._masks.setdefault(choice.index, [])
        masks += _masks(choice.tokens[len(masks) :]) if choice.req.params.mask else ()

    def whole(self, deltas: list[Delta]) -> Any:
        choices = [delta.choice for delta in deltas]
        entries = [_entry(delta, self._masks[delta.choice.index]) for delta in deltas]
        return self._envelope(choices[0], entries) | {"usage": usage_fields(choices)}

    def event(self, delta: Delta) -> Any:
        return self._envelope(delta.choice, [_entry(delta, _masks(delta.tokens))])

    def _envelope(self, choice: Choice, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {"request_id": self._id, "seed": choice.req.params.seed, "choices": entries}


def _masks(tokens: list[Token]) -> list[Raw]:
    return [Raw(encode_json(memoryview(token.mask).cast("i").tolist())) for token in tokens]


def _entry(delta: Delta, masks: list[Raw]) -> dict[str, Any]:
    req, last = delta.choice.req, delta.events[-1] if delta.events else None
    return {
        "index": delta.choice.index,
        "token_ids": [token.id for token in delta.tokens],
        "logprobs": {"content": list(map(_logprobs, delta.tokens))} if req.with_logprobs else None,
        "sampling_mask": masks if req.params.mask else None,
        "finish_reason": last.reason if type(last) is End else None,
    }


def _logprobs(token: Token) -> dict[str, Any]:
    """With a mask they are taken within it, since that is where the trainer takes its own."""
    own, top = within_mask(token) if token.mask else token.logprob, token.top
    if token.mask and top:
        within = dict(zip(memoryview(token.mask).cast("i"), memoryview(token.mask_logprobs).cast("f"), strict=True))
        top = tuple((id, within[id]) for id, _ in top if id in within)
    return _row(token.id, own) | {"top_logprobs": [_row(*each) for each in top]}


def _row(id: int, logprob: float) -> dict[str, Any]:
    """Clients read `token_id` since vLLM 0.32, and `token` before."""
    return {"token_id": id, "token": id_label(id), "logprob": finite(logprob)}
