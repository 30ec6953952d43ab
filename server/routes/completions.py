"""POST /v1/completions"""

from typing import Any

from fastapi import Request, Response

from engine.request import Token
from server.generation.choice import Choice, Delta
from server.generation.sampling import TokenizedRequest, as_batch
from server.http.route import Role, routes_for, service_of
from server.model import ServedModel
from server.protocol.body import Integer, Items
from server.routes.openai import SPELLING, OpenAIFormat, OpenAIRequest, finite
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.text.detokenizer import Detokenizer, TextOptions

routes = routes_for(Role.GENERATION)

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    add_special_tokens: bool | None = None
    echo: bool | None = None
    logprobs: Integer | bool | None = None  # how many alternatives to list


@routes.post("/v1/completions")
async def completions(request: Request, body: CompletionRequest) -> Response:
    """Continues a text, as OpenAI does."""
    service = service_of(request)
    service.check_model_name(body.model)
    prompts, _ = as_batch(body.prompt)
    service.check_choice_count(len(prompts) * (body.n or 1), "prompt")
    origin = Origin.of(request, body, body.stream)
    format = CompletionFormat(service.model, body, id := body.new_id("cmpl", origin), origin.created, prompts)
    encoded = await service.model.encode_prompts(prompts, service.context_length, body.add_special_tokens is not False)
    reqs: list[TokenizedRequest] = []
    recipe = body.recipe(service.model, body.min_tokens)
    for index, prompt in enumerate(encoded):
        reqs += recipe.reqs(
            id if len(prompts) == 1 else f"{id}_{index}",
            prompt,
            body.cache_salt,
            id,
            with_logprobs=format.with_logprobs,
            max_new_tokens=body.token_limit(DEFAULT_MAX_TOKENS),
            seed=origin.seed(body.seed, index),
            top_logprobs=int(body.logprobs or 0),
            score_from=1 if body.echo and format.with_logprobs and len(prompt) > 1 else None,
        )
    reqs = body.ask_for_experts(reqs, service.model)
    return Reply(request, origin, reqs, format, SPELLING | {"top_logprobs": "logprobs"})


class CompletionFormat(OpenAIFormat):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: ServedModel, request: CompletionRequest, id: str, created: int, prompts: list[str | list[int]]
    ) -> None:
        self.with_logprobs = request.logprobs is not None and request.logprobs is not False
        super().__init__(model, request, id, created, self.with_logprobs)
        self.echoes = bool(request.echo)
        self._prompts = prompts
        self._n = request.n or 1
        self._echoed_length: dict[int, int] = {}

    def content(self, delta: Delta, streamed: bool) -> dict[str, Any]:
        content: dict[str, Any] = {"text": delta.text, "logprobs": None}
        choice, echoing = delta.choice, self.echoes and delta.start == 0
        if echoing:
            echoed = self._prompt_text(choice)
            self._echoed_length[choice.index] = len(echoed)
            content["text"] = echoed + delta.text
        if self.with_logprobs:
            rows = self._prompt_rows(choice) if echoing else []
            shift = self._echoed_length.get(choice.index, 0)
            rows += [self._row(token, shift + choice.offsets[at]) for at, token in enumerate(delta.tokens, delta.start)]
            columns = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
            content["logprobs"] = {name: [row[place] for row in rows] for place, name in enumerate(columns)}
        if len(self._prompts) > 1:  # each prompt draws a seed of its own
            content["seed"] = choice.req.params.seed
        return content

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self._n]
        return prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt)

    def _prompt_rows(self, choice: Choice) -> list[tuple[Any, ...]]:
        first, text = choice.req.prompt[0], self._prompt_text(choice)
        detokenizer = Detokenizer(self.tokenizer, TextOptions(skip_special_tokens=False))
        # A BOS token that the tokenizer added has a row, but no place in the text.
        if first not in self.tokenizer.special_ids or text.startswith(self.tokenizer.token_text(first)):
            detokenizer.push(first)
        rows: list[tuple[Any, ...]] = [(self.label(first), None, None, 0)]
        for token in choice.scores:
            rows.append(self._row(token, detokenizer.length))
            detokenizer.push(token.id)
        return rows

    def _row(self, token: Token, offset: int) -> tuple[Any, ...]:
        label = self.label
        top = {label(id): finite(logprob) for id, logprob in (*token.top, (token.id, token.logprob))}
        return label(token.id), finite(token.logprob), top, offset
