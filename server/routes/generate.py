"""POST /generate, SGLang's native API."""

from typing import Any, get_args

from fastapi import Request, Response

from engine.errors import RequestError
from server.errors import spelled
from server.generation.choice import Choice, Delta
from server.generation.resume import resumed
from server.generation.sampling import Recipe, SamplingFields, TokenizedRequest, as_batch
from server.http.route import Role, routes_for, service_of
from server.model import ServedModel
from server.protocol.body import Body, Integer, Items, Name, Priority
from server.protocol.constraints import Constraint
from server.routes.format import Format
from server.routes.meta_info import meta_info
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.routes.routed_experts import as_int32, with_experts
from server.routes.token_rows import MaskLogprobs, TokenRows, Wanted, packed_top_logprobs
from server.service import Service

routes = routes_for(Role.GENERATION)


class CustomParams(Body):
    """slime's additions to SGLang."""

    return_top_p_token_ids: bool | None = None
    return_top_p_log_probs: bool | None = None

    @property
    def flat_masks(self) -> MaskLogprobs | None:
        return "support" if self.return_top_p_log_probs else "selected" if self.return_top_p_token_ids else None


class NativeSampling(SamplingFields):
    max_new_tokens: Integer | None = 128
    min_new_tokens: Integer | None = None
    sampling_seed: Integer | None = None
    json_schema: str | None = None
    structural_tag: str | None = None
    custom_params: CustomParams | None = None

    def constraints(self) -> list[Constraint]:
        own = [
            Constraint("json_schema", "json_schema", self.json_schema or ""),
            Constraint("structural_tag", "structural_tag", self.structural_tag or ""),
        ]
        return [each for each in own if each.source] + super().constraints()


class GenerateRequest(Body):
    generates = True

    text: str | Items[str] | None = None
    input_ids: Items[int] | Items[Items[int]] | None = None
    stream: bool | None = None
    return_text_in_logprobs: bool | None = None
    return_prompt_token_ids: bool | None = None
    priority: Priority | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: Integer | None = None
    resume_ids: Items[int] | Items[Items[int] | None] | None = None
    # In a batch, each of these is one value for all prompts or a list with one for each.
    rid: Name | Items[Name] | None = None
    cache_salt: Name | Items[Name] | None = None
    extra_key: Name | Items[Name] | None = None
    lora_path: Name | Items[Name | None] | None = None
    sampling_params: NativeSampling | Items[NativeSampling] | None = None
    return_logprob: bool | Items[bool] | None = None
    logprob_start_len: Integer | Items[int] | None = None
    top_logprobs_num: Integer | Items[int] | None = None
    token_ids_logprob: Items[int] | Items[Items[int] | None] | None = None
    return_sampling_mask: bool | Items[bool] | None = None
    sampling_logprobs_mode: str | Items[str | None] | None = None

    @property
    def may_be_slimes(self) -> bool:
        """slime needs its top logprobs packed, and has no field to ask with: its patched SGLang always packs them."""
        return bool(self.input_ids) and not self.return_text_in_logprobs and self.logprob_start_len in (None, -1)

    def per_prompt(self, name: str, count: int, default: Any) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list):
            return [default if value is None else value] * count
        if len(value) != count:
            raise RequestError(name, f"has {len(value)} entries for {count} prompts")
        return value

    def probe_ids(self, count: int) -> list[Any]:
        ids = self.token_ids_logprob
        return self.per_prompt("token_ids_logprob", count, None) if _is_nested(ids) else [ids] * count

    def mask_logprobs(self, count: int) -> list[MaskLogprobs | None]:
        """For each prompt, which logprobs come with its masks, or None for no masks."""
        modes = self.per_prompt("sampling_logprobs_mode", count, None)
        if any(mode and mode not in get_args(MaskLogprobs) for mode in modes):
            raise RequestError("sampling_logprobs_mode", "must be 'selected' or 'support'")
        asked = self.per_prompt("return_sampling_mask", count, False)
        return [(mode or "selected") if each else None for each, mode in zip(asked, modes, strict=True)]

    def resume_ids_per_reply(self, count: int) -> list[list[int]]:
        lists: list[Any] = self.resume_ids or []
        lists = lists if _is_nested(lists) else [lists]
        if len(lists) != count:
            raise RequestError("resume_ids", f"must hold a list of ids for each of the {count} replies, in their order")
        return [ids or [] for ids in lists]


def _is_nested(ids: list[Any] | None) -> bool:
    return bool(ids and not isinstance(ids[0], int))


@routes.post("/generate")
async def generate(request: Request, body: GenerateRequest) -> Response:
    """Continues a text, as SGLang does."""
    service, origin = service_of(request), Origin.of(request, body, body.stream)
    if body.text and body.input_ids:
        raise RequestError("text", "and input_ids cannot both be given")
    if body.text is None and body.input_ids is None:
        raise RequestError("text", "or input_ids is required")
    source = "input_ids" if body.input_ids or body.text is None else "text"
    spelling = {
        "prompt": source,
        "seed": "sampling_seed",
        "top_logprobs": "top_logprobs_num",
        "logprobs": "return_logprob",
    }
    prompts, batched = as_batch(getattr(body, source))
    samplings = body.per_prompt("sampling_params", len(prompts), NativeSampling())
    service.check_choice_count(sum(sampling.n or 1 for sampling in samplings), source)
    several = batched or (samplings[0].n or 1) > 1
    packs_top = body.may_be_slimes and not several
    format = NativeFormat(service, several, bool(body.return_prompt_token_ids), packs_top)
    with spelled(spelling):
        encoded = await service.model.encode_prompts(prompts, service.context_length)

    recipes = await _recipes(service.model, samplings)
    reqs: list[TokenizedRequest] = []
    labels = service.model.tokenizer if body.return_text_in_logprobs else None
    for prompt, sampling, recipe, rid, salt, extra_key, adapter, with_logprobs, start, top, probe_ids, masks in zip(
        encoded,
        samplings,
        recipes,
        _request_ids(body, origin, len(prompts), batched),
        body.per_prompt("cache_salt", len(prompts), None),
        body.per_prompt("extra_key", len(prompts), None),
        body.per_prompt("lora_path", len(prompts), None),
        body.per_prompt("return_logprob", len(prompts), False),
        body.per_prompt("logprob_start_len", len(prompts), -1),
        body.per_prompt("top_logprobs_num", len(prompts), 0),
        body.probe_ids(len(prompts)),
        body.mask_logprobs(len(prompts)),
        strict=True,
    ):
        if with_logprobs and not -1 <= start <= len(prompt):
            raise RequestError("logprob_start_len", f"must be -1 or lie within the prompt's {len(prompt)} tokens")
        wanted = Wanted(with_logprobs, start, labels, masks, (sampling.custom_params or CustomParams()).flat_masks)
        reqs += recipe.with_outer(body.priority, extra_key, adapter, "lora_path").reqs(
            rid,
            prompt,
            salt,
            body.rid if isinstance(body.rid, str) else "",
            with_logprobs=with_logprobs,
            max_new_tokens=sampling.max_new_tokens,
            repetition_counts_prompt=False,  # as in SGLang
            seed=origin.seed(sampling.sampling_seed, len(reqs)),
            top_logprobs=top if with_logprobs else 0,
            score_from=start + 1 if with_logprobs and 0 <= start < len(prompt) - 1 else None,
            mask=wanted.mask,
            probe_ids=tuple(probe_ids or ()) if with_logprobs else (),
        )
        format.rows += [TokenRows(wanted) for _ in range(sampling.n or 1)]
    if body.return_routed_experts:
        reqs = with_experts(reqs, service.model, body.routed_experts_start_len)
    if body.resume_ids:
        pairs, length = list(zip(reqs, body.resume_ids_per_reply(len(reqs)), strict=True)), service.context_length
        size = sum(len(ids) + sum(map(len, req.text.stop)) for req, ids in pairs if ids)
        reqs = await service.model.offload(size, lambda: [resumed(*pair, service.model, length) for pair in pairs])
    return Reply(request, origin, reqs, format, spelling)


async def _recipes(model: ServedModel, samplings: list[NativeSampling]) -> list[Recipe]:
    distinct = {id(each): each for each in samplings}
    recipes = await model.offload(
        sum(len(each.logit_bias or ()) for each in distinct.values()),
        lambda: {key: each.recipe(model, each.min_new_tokens) for key, each in distinct.items()},
    )
    return [recipes[id(each)] for each in samplings]


def _request_ids(body: GenerateRequest, origin: Origin, count: int, batched: bool) -> list[str]:
    if isinstance(body.rid, list):
        return [rid or origin.id(str(at)) for at, rid in enumerate(body.per_prompt("rid", count, None))]
    rid = body.rid or origin.id()
    return [f"{rid}_{index}" for index in range(count)] if batched else [rid]


class NativeFormat(Format):
    def __init__(self, service: Service, several: bool, with_prompt: bool = False, packs_top: bool = False) -> None:
        self.rows: list[TokenRows] = []  # by choice
        self._several, self._with_prompt, self._packs_top = several, with_prompt, packs_top
        self._incremental = service.settings.http.incremental_streaming_output
        self._routing = service.model.routing

    def note(self, choice: Choice) -> None:
        self.rows[choice.index].catch_up(choice)

    def whole(self, deltas: list[Delta]) -> Any:
        results = [self._result(delta.choice, delta) for delta in deltas]
        if self._packs_top and (width := deltas[0].choice.req.params.top_logprobs):
            results[0]["meta_info"] |= packed_top_logprobs(deltas[0].tokens, width)
        return results if self._several else results[0]

    def event(self, delta: Delta) -> Any:
        result = self._result(delta.choice, delta if self._incremental else delta.choice)
        return result | {"index": delta.choice.index} if self._several else result

    def _result(self, choice: Choice, shown: Delta | Choice) -> dict[str, Any]:
        info = meta_info(choice) | self.rows[choice.index].fields(choice, self._incremental)
        if choice.finish:
            info |= as_int32(choice, self._routing)
        result = {"text": shown.text, "output_ids": [token.id for token in shown.tokens], "meta_info": info}
        is_repeat = isinstance(shown, Delta) and shown.start
        return result | {"prompt_token_ids": choice.req.prompt} if self._with_prompt and not is_repeat else result
