"""POST /generate, SGLang's native API."""

import uuid
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request, Response

from engine.errors import RequestError
from server.body import Body, Integer, Items, Name, read_body
from server.choice import Choice, Span
from server.constraints import Constraint
from server.reply import Format, Reply
from server.responses import spelled
from server.routes.meta_info import input_logprobs, meta_info, output_logprobs
from server.sampling import Job, SamplingFields, as_batch
from server.service import Service, service_of

routes = APIRouter()


class NativeSampling(SamplingFields):
    harmless = frozenset({"spaces_between_special_tokens"})  # tokenizer.json never adds any
    lacking = {"stop_regex": (), "custom_params": ()}

    max_new_tokens: Integer | None = 128
    min_new_tokens: Integer | None = None
    sampling_seed: Integer | None = None
    json_schema: str | None = None
    structural_tag: str | None = None

    def constraints(self) -> list[Constraint]:
        own = [
            Constraint("json_schema", "json_schema", self.json_schema or ""),
            Constraint("structural_tag", "structural_tag", self.structural_tag or ""),
        ]
        return [each for each in own if each.source] + super().constraints()


class GenerateRequest(Body):
    harmless = frozenset({"log_metrics", "sampling_logprobs_mode"})  # the mode matters only with a sampling mask
    lacking = {
        "token_ids_logprob": (),
        "return_sampling_mask": (),
        "return_hidden_states": (),
        "resume_ids": (),
        "input_embeds": (),
        "image_data": (),
        "lora_path": (),
    }

    text: str | Items[str] | None = None
    input_ids: Items[int] | Items[Items[int]] | None = None
    stream: bool | None = None
    return_text_in_logprobs: bool | None = None
    cache_salt: Name | None = None
    # In a batch, each of these is one value for all prompts or a list with one for each.
    rid: Name | Items[Name] | None = None
    sampling_params: NativeSampling | Items[NativeSampling] | None = None
    return_logprob: bool | Items[bool] | None = None
    logprob_start_len: Integer | Items[int] | None = None
    top_logprobs_num: Integer | Items[int] | None = None

    def per_prompt(self, name: str, count: int, default: Any) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list):
            return [default if value is None else value] * count
        if len(value) != count:
            raise RequestError(name, f"has {len(value)} entries for {count} prompts")
        return value


@routes.post("/generate")
async def generate(request: Request) -> Response:
    service, body = service_of(request), await read_body(request, GenerateRequest)
    if body.text and body.input_ids:
        raise RequestError("text", "and input_ids cannot both be given")
    if body.text is None and body.input_ids is None:
        raise RequestError("text", "or input_ids is required")
    source = "input_ids" if body.input_ids or body.text is None else "text"
    spelling = {"prompt": source, "seed": "sampling_seed", "top_logprobs": "top_logprobs_num"}
    prompts, batched = as_batch(getattr(body, source))
    samplings = body.per_prompt("sampling_params", len(prompts), NativeSampling())
    service.check_choice_count(sum(sampling.n or 1 for sampling in samplings), source)
    format = NativeFormat(service, body, batched or (samplings[0].n or 1) > 1)
    with spelled(spelling):
        encoded = await service.model.encode_prompts(prompts, service.router.context_length)

    jobs: list[Job] = []
    for prompt, sampling, rid, with_logprobs, start, top in zip(
        encoded,
        samplings,
        _request_ids(body, len(prompts), batched),
        body.per_prompt("return_logprob", len(prompts), False),
        body.per_prompt("logprob_start_len", len(prompts), -1),
        body.per_prompt("top_logprobs_num", len(prompts), 0),
        strict=True,
    ):
        if with_logprobs and not -1 <= start <= len(prompt):
            raise RequestError("logprob_start_len", f"must be -1 or lie within the prompt's {len(prompt)} tokens")
        jobs += sampling.jobs(
            service.model,
            rid,
            prompt,
            body.cache_salt,
            max_new_tokens=sampling.max_new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            seed=sampling.sampling_seed,
            top_logprobs=top if with_logprobs else 0,
            score_from=start + 1 if with_logprobs and 0 <= start < len(prompt) - 1 else None,
        )
        format.logprobs += [_Logprobs(start) if with_logprobs else None for _ in range(sampling.n or 1)]
    return Reply(service, jobs, format, bool(body.stream), spelling)


def _request_ids(body: GenerateRequest, count: int, batched: bool) -> list[str]:
    if isinstance(body.rid, list):
        return [rid or uuid.uuid4().hex for rid in body.per_prompt("rid", count, None)]
    rid = body.rid or uuid.uuid4().hex
    return [f"{rid}_{index}" for index in range(count)] if batched else [rid]


@dataclass
class _Logprobs:
    """One choice's logprob rows, kept so that a cumulative stream builds each row once."""

    prompt_start: int
    rows: dict[str, list[Any]] = field(default_factory=dict)


class NativeFormat(Format):
    def __init__(self, service: Service, request: GenerateRequest, several: bool) -> None:
        super().__init__()
        self.logprobs: list[_Logprobs | None] = []  # by choice
        self._several = several
        self._incremental = service.settings.incremental_streaming_output
        self._labels = service.model.tokenizer if request.return_text_in_logprobs else None

    def whole(self, choices: list[Choice]) -> Any:
        results = [self._result(choice, choice.whole()) for choice in choices]
        return results if self._several else results[0]

    def event(self, choice: Choice, span: Span) -> Any:
        result = self._result(choice, span)
        return result | {"index": choice.index} if self._several else result

    def _result(self, choice: Choice, new: Span) -> dict[str, Any]:
        info = meta_info(choice)
        if logprobs := self.logprobs[choice.index]:
            rows = output_logprobs(new.tokens, self._labels)
            rows |= input_logprobs(choice, logprobs.prompt_start if new.start == 0 else -1, self._labels)
            if not self._incremental:
                for name, new_rows in rows.items():
                    logprobs.rows.setdefault(name, []).extend(new_rows)
                rows = logprobs.rows
            info |= rows
        shown = new if self._incremental else choice.whole()
        return {"text": shown.text, "output_ids": [token.id for token in shown.tokens], "meta_info": info}
