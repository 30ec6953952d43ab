"""POST /inference/v1/generate, vLLM's API of token ids, which trainers use."""

from typing import Annotated, Any

from fastapi import Request, Response
from msgspec import Raw
from pydantic import Field

from engine.parts.routing_layout import RoutingLayout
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
from server.routes.routed_experts import as_array, with_experts
from server.routes.token_rows import MaskLogprobs, within_mask

routes = routes_for(Role.GENERATION)

_SPELLING = SPELLING | {"prompt": "token_ids", "top_logprobs": "logprobs"}
_SPELLING |= {"routed_experts_start_len": "routed_experts_prompt_start"}


class TokensSampling(SamplingFields):
    # `stream` decides the first, and a reply has ids and no text.
    harmless = frozenset({"output_kind", "detokenize", "return_token_ids"})

    max_tokens: Integer | None = None
    min_tokens: Integer | None = None
    seed: Integer | None = None
    logprobs: Annotated[Integer, Field(ge=0)] | None = None  # how many alternatives to list
    prompt_logprobs: Annotated[Integer, Field(ge=0)] | None = None  # likewise
    return_sampling_mask: bool | None = None
    return_routed_experts: bool | None = None  # vLLM has a flag for this
    routed_experts_prompt_start: Integer | None = None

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
    reqs = recipe.with_outer(body.priority, None, service.model.adapter_of(body.model), "model").reqs(
        id,
        body.token_ids,
        body.cache_salt,
        with_logprobs=with_logprobs or sampling.prompt_logprobs is not None,
        max_new_tokens=sampling.max_tokens,
        seed=origin.seed(sampling.seed),
        top_logprobs=max(sampling.logprobs or 0, sampling.prompt_logprobs or 0),
        score_from=1 if sampling.prompt_logprobs is not None and len(body.token_ids) > 1 else None,
        mask=sampling.mask,
    )
    if sampling.return_routed_experts:
        reqs = with_experts(reqs, service.model, sampling.routed_experts_prompt_start)
    return Reply(request, origin, reqs, TokensFormat(id, sampling, service.model.routing), _SPELLING)


@routes.post("/skyrl/v1/generate")
async def generate_with_experts(request: Request, body: TokensRequest) -> Response:
    """Continues token ids and gives their routed experts, as SkyRL's server does."""
    body.sampling_params = body.sampling_params or TokensSampling()
    body.sampling_params.return_routed_experts = True
    return await generate_tokens(request, body)


class TokensFormat(Format):
    def __init__(self, id: str, sampling: TokensSampling, routing: RoutingLayout | None) -> None:
        self._id, self._sampling, self._routing = id, sampling, routing
        self._masks: dict[int, list[Raw]] = {}  # by choice

    def note(self, choice: Choice) -> None:
        masks = self._masks.setdefault(choice.index, [])
        masks += _masks(choice.tokens[len(masks) :]) if choice.req.params.mask else ()

    def whole(self, deltas: list[Delta]) -> Any:
        choices = [delta.choice for delta in deltas]
        entries = [self._entry(delta, self._masks[delta.choice.index]) for delta in deltas]
        return self._envelope(deltas[0], entries) | {"usage": usage_fields(choices)}

    def event(self, delta: Delta) -> Any:
        return self._envelope(delta, [self._entry(delta, _masks(delta.tokens))])

    def _envelope(self, delta: Delta, entries: list[dict[str, Any]]) -> dict[str, Any]:
        choice, width = delta.choice, self._sampling.prompt_logprobs
        envelope = {"request_id": self._id, "seed": choice.req.params.seed, "choices": entries}
        if width is None or delta.start:
            return envelope
        return envelope | {"prompt_logprobs": [None, *(_scored(token, width) for token in choice.scores)]}

    def _entry(self, delta: Delta, masks: list[Raw]) -> dict[str, Any]:
        width, last = self._sampling.logprobs, delta.events[-1] if delta.events else None
        return {
            "index": delta.choice.index,
            "token_ids": [token.id for token in delta.tokens],
            "logprobs": None if width is None else {"content": [_logprobs(token, width) for token in delta.tokens]},
            "sampling_mask": masks if delta.choice.req.params.mask else None,
            "finish_reason": last.reason if type(last) is End else None,
            **as_array(delta.choice, self._routing),
        }


def _masks(tokens: list[Token]) -> list[Raw]:
    return [Raw(encode_json(memoryview(token.mask).cast("i").tolist())) for token in tokens]


def _scored(token: Token, width: int) -> dict[str, Any]:
    """A prompt token's logprob comes first, which is where prime-rl looks, and then the likeliest tokens'."""
    return {str(id): {"logprob": finite(logprob)} for id, logprob in ((token.id, token.logprob), *token.top[:width])}


def _logprobs(token: Token, width: int) -> dict[str, Any]:
    """With a mask they are taken within it, since that is where the trainer takes its own."""
    own, top = within_mask(token) if token.mask else token.logprob, token.top[:width]
    if token.mask and top:
        within = dict(zip(memoryview(token.mask).cast("i"), memoryview(token.mask_logprobs).cast("f"), strict=True))
        top = tuple((id, within[id]) for id, _ in top if id in within)
    return _row(token.id, own) | {"top_logprobs": [_row(*each) for each in top]}


def _row(id: int, logprob: float) -> dict[str, Any]:
    """Clients read `token_id` since vLLM 0.32, and `token` before."""
    return {"token_id": id, "token": id_label(id), "logprob": finite(logprob)}
