"""The library's adapter over the generation core, in the host's process."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from baton.launch.offline import wait_for_room
from baton.library import wire
from baton.library.reply import Reply, ToolCall
from disagg.routing.fleet import Unavailable
from engine.errors import RequestError
from engine.request import check_request
from server.errors import spelled
from server.generation.choice import Delta
from server.generation.generation import Generation
from server.generation.sampling import TokenizedRequest
from server.http.body import B, parse_body
from server.http.responses import HttpError
from server.limits import MAX_NAME_CHARACTERS, MAX_REQUEST_TOKENS
from server.protocol.body import Body, Integer, Items
from server.protocol.events import End, Output
from server.routes.chat import ChatRequest
from server.routes.completions import DEFAULT_MAX_TOKENS
from server.routes.memory import memory_tags
from server.routes.openai import SPELLING, OpenAIRequest
from server.service import Service, Ticket

Samples = list[TokenizedRequest]  # of one prompt
Prepare = Callable[[str, str], Samples]  # from an id, and an input as JSON

_GROUP = 128  # choices that are submitted together; other calls take their turns in between
_NO_MEANING = {
    "stream": "use stream_generate or stream_chat",
    "echo": "prompt_logprobs=True scores the prompt",
    "return_meta_info": "it is for HTTP",
    "return_sampling_mask": "it is for HTTP",
    "return_routed_experts": "it is for HTTP",
}


class _Prompt(Body):
    prompt: str | Items[int]


class _PromptOptions(OpenAIRequest):
    harmless = OpenAIRequest.harmless | set(_NO_MEANING)  # until `_options` refuses them, with advice

    add_special_tokens: bool | None = None
    logprobs: Integer | bool | None = None  # as a number, /v1/completions' name for `top_logprobs`
    top_logprobs: Integer | None = None
    prompt_logprobs: bool | None = None


class Calls:
    def __init__(self, service: Service) -> None:
        self._service, self._numbers = service, itertools.count()
        self._turn = asyncio.Lock()  # calls wait for room in the order that they came

    async def update(self, work: wire.Update) -> None:
        if work.version is not None:
            _check_name("version", work.version)
        await self._service.updater.load(work.path, work.version, False, is_checkpoint=work.is_checkpoint)

    async def change_adapter(self, work: wire.Adapter) -> None:
        _check_name("lora_name", work.name)
        loader = self._service.adapter_loader
        await (loader.unload(work.name) if work.path is None else loader.load(work.name, work.path, replaces=True))

    async def change_memory(self, work: wire.Memory) -> None:
        updater = self._service.updater
        await (updater.release_memory if work.releases else updater.resume_memory)(memory_tags(work.tags))

    async def generate(self, work: wire.Generate, emit: Callable[[Reply], object]) -> None:
        if released := self._service.fleet.released:  # most callers have one thread, which would wait for ever
            raise Unavailable(f"memory is released ({', '.join(released)}); call resume_memory_occupation first")
        service, id, first = self._service, f"call-{next(self._numbers)}", 0
        spelling = SPELLING | {"prompt": "messages" if work.is_chat else "prompt"}
        prepare = self._for_chat(work.options) if work.is_chat else self._for_prompts(work.options)
        prompts: list[Samples] = []
        for start in range(0, len(work.inputs), _GROUP):  # all first, so that a bad one costs no work
            part = range(len(work.inputs))[start : start + _GROUP]
            size = sum(len(work.inputs[index]) + len(work.options) for index in part)
            prompts += await service.model.offload(size, partial(self._prepared, work, part, prepare, id, spelling))
        with ExitStack() as cleanup:  # a task that is cancelled before it runs closes nothing
            async with asyncio.TaskGroup() as tasks:
                for reqs in self._groups(prompts):
                    async with self._turn:
                        await wait_for_room(service, len(reqs), sum(req.length for req in reqs))
                        generation = cleanup.enter_context(
                            closing(Generation(service, Ticket(service, id), reqs, spelling))
                        )
                        await generation.start()
                    tasks.create_task(_read(generation, first, work.is_streamed, emit))
                    first += len(reqs)

    def _options(self, options: str, shape: type[B]) -> B:
        body = _parsed(options, shape)
        assert isinstance(body, OpenAIRequest)
        for name, advice in _NO_MEANING.items():
            if getattr(body, name, None):
                raise RequestError(name, f"is not a parameter here; {advice}")
        self._service.check_model_name(body.model)
        self._service.adapter_id(body.adapter_name(self._service.model), "lora_path")
        self._service.check_choice_count(body.n or 1, "n")
        return body

    def _for_chat(self, options: str) -> Prepare:
        self._options(options, ChatRequest)
        service, rest = self._service, f",{options[1:]}" if options != "{}" else "}"

        def prepare(id: str, messages: str) -> Samples:
            body = _parsed(f'{{"messages":{messages}{rest}', ChatRequest)
            return body.prepare(service.model, id, service.context_length)

        return prepare

    def _for_prompts(self, options: str) -> Prepare:
        body, model = self._options(options, _PromptOptions), self._service.model
        with spelled(SPELLING):
            recipe = body.recipe(model, body.min_tokens)

        def prepare(id: str, text: str) -> Samples:
            if isinstance(prompt := _parsed(f'{{"prompt":{text}}}', _Prompt).prompt, str):
                prompt = model.encode_prompt(prompt, self._service.context_length, body.add_special_tokens is not False)
            return recipe.reqs(
                id,
                prompt,
                body.cache_salt,
                max_new_tokens=body.token_limit(DEFAULT_MAX_TOKENS),
                seed=body.seed,
                top_logprobs=body.top_logprobs or (0 if body.logprobs is True else body.logprobs),
                score_from=1 if body.prompt_logprobs and len(prompt) > 1 else None,
            )

        return prepare

    def _prepared(
        self, work: wire.Generate, part: range, prepare: Prepare, id: str, spelling: dict[str, str]
    ) -> list[Samples]:
        prompts, service = [], self._service
        for index in part:
            try:
                with spelled(spelling):
                    prompts.append(reqs := prepare(f"{id}-{index}", work.inputs[index]))
                    check_request(
                        reqs[0].prompt, reqs[0].params, service.model.config.vocab_size, service.context_length
                    )
            except RequestError as error:
                if len(work.inputs) == 1:
                    raise
                raise RequestError(f"{'conversations' if work.is_chat else 'prompts'}[{index}]:", str(error)) from None
        return prompts

    def _groups(self, prompts: list[Samples]) -> Iterator[list[TokenizedRequest]]:
        """Each is a request that the queue could hold twice, so that one runs while another's last replies end."""
        limits = self._service.settings.admission
        most = min(_GROUP, limits.max_queued_requests // 2)
        most_tokens = min(MAX_REQUEST_TOKENS, limits.max_queued_tokens // 2)
        group: list[TokenizedRequest] = []
        held = 0
        for reqs in prompts:
            tokens = len(reqs) * reqs[0].length
            if group and (len(group) + len(reqs) > most or held + tokens > most_tokens):
                yield group
                group, held = [], 0
            group += reqs
            held += tokens
        if group:
            yield group


def _check_name(field: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise RequestError(field, f"must have 1 to {MAX_NAME_CHARACTERS} characters")


def _parsed(text: str, shape: type[B]) -> B:
    try:
        return parse_body(text.encode(), shape)
    except HttpError as error:
        raise RequestError("the call", str(error).removeprefix("the request body").lstrip()) from None


async def _read(generation: Generation, first: int, is_streamed: bool, emit: Callable[[Reply], object]) -> None:
    with closing(generation):
        async for delta in generation.stream() if is_streamed else generation.ended():
            emit(_reply(delta, first))


def _reply(delta: Delta, first: int) -> Reply:
    choice, tokens, output = delta.choice, delta.tokens, Output.of(delta.events)
    end = delta.events[-1] if delta.events else None
    return Reply(
        index=first + choice.index,
        text=output.content,
        token_ids=[token.id for token in tokens],
        logprobs=[token.logprob for token in tokens],
        finish_reason=end.reason if isinstance(end, End) else None,
        reasoning=output.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments) for call in output.calls],
        seed=choice.req.params.seed,
        weight_version=choice.record.versions[-1][0] if choice.record.versions else choice.ended_under,
        top_logprobs=[dict(token.top) for token in tokens] if choice.req.params.top_logprobs else [],
        prompt_token_ids=[] if delta.start else choice.req.prompt,
        prompt_logprobs=[] if delta.start else [token.logprob for token in choice.scores],
    )
