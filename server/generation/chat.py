"""Turns a conversation into requests: its prompt, the grammar of its replies, and the parsers that will read them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from engine.request import SamplingParams
from server.generation.conversation import Conversation
from server.generation.sampling import SamplingFields, TokenizedRequest
from server.model import ServedModel
from server.protocol.constraints import Constraint
from server.tools.grammar import reply_constraints
from server.tools.parser import Expected, ReplyParser
from server.tools.preamble import ReasoningPreamble
from server.tools.repeats import UntilRepeat
from server.tools.types import argument_types

_TAIL_TOKENS = 32  # enough to spell a reasoning marker and the whitespace after it


def chat_requests(
    model: ServedModel,
    conversation: Conversation,
    sampling: SamplingFields,
    context_length: int,
    input_ids: list[int] | None = None,
    separate_reasoning: bool = True,
    min_new_tokens: int | None = None,
    **options: Any,
) -> list[TokenizedRequest]:
    """`input_ids` stand in for the messages. `options` are those of `Recipe.reqs`."""
    offer, given = conversation.offer(), sampling.constraints()
    prompt = input_ids or model.encode_prompt(chat_text(model, conversation, given), context_length, templated=True)
    expected = _expected_reasoning(model, prompt, "" if input_ids else conversation.begun())
    constrained = any(each.kind != "structural_tag" for each in given)
    expected = replace(expected, separate=separate_reasoning, eos_ids=model.eos_ids, constrained=constrained)
    if offer:
        names = frozenset(function.name for function in offer.functions.values())
        expected = replace(expected, calls=model.dialect.calls, names=names)
        if model.dialect.calls.notation:
            types = {function.name: argument_types(function.parameters) for function in offer.functions.values()}
            expected = replace(expected, types=types)
    marker_ids = model.tokenizer.special_ids_of(expected.markers)
    constraints = reply_constraints(given, expected, offer, marker_ids)
    recipe, preamble = sampling.recipe(model, min_new_tokens, constraints), None
    if expected.reasoning:
        preamble = partial(ReasoningPreamble, expected.reasoning, expected.opened, recipe.text.stop)
    if marker_ids or preamble:
        recipe = replace(recipe, text=replace(recipe.text, marker_ids=frozenset(marker_ids), preamble=preamble))
    text, reqs = recipe.text, recipe.reqs(prompt=prompt, **model.chat_defaults | options)
    if offer and offer.forced and not offer.single:
        reqs = [replace(req, detokenizer=UntilRepeat(model.tokenizer, text, prompt, expected)) for req in reqs]
    if expected.markers:
        stem = hashlib.sha256(b"[%b," % msgspec.json.encode(prompt if offer else []))  # once, as it may be long
        ids: list[Callable[[str, int], str]] = [partial(_call_id, stem, req.params) for req in reqs]
        if (format := expected.calls) and format.numbered:
            earlier = sum(len(message.tool_calls or ()) for message in conversation.messages or ())
            ids = [lambda name, index: format.numbered_id(name, earlier + index)] * len(reqs)
        reqs = [replace(req, parser=ReplyParser(expected, id)) for req, id in zip(reqs, ids, strict=True)]
    return reqs


def chat_text(model: ServedModel, conversation: Conversation, given: list[Constraint]) -> str:
    """The prompt, for a reply that has these constraints."""
    offer = conversation.offer()
    return conversation.text(model, _how_to_answer(given) if offer and not offer.forced else "")


def _how_to_answer(given: list[Constraint]) -> str:
    """The grammar leaves a choice of a call or JSON. Untold, a model that wants to write prose calls again for ever."""
    if not given or given[0].kind != "json_schema":
        return ""
    source = given[0].source
    schema = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
    return f"When you answer the user, write only JSON that follows this schema:\n{schema}"


def _expected_reasoning(model: ServedModel, prompt: list[int], begun: str) -> Expected:
    """The prompt's end says whether the reply is inside its reasoning, past it, or free to begin it."""
    if not (format := model.dialect.reasoning):
        return Expected()
    tail = model.tokenizer.decode(id for id in prompt[-_TAIL_TOKENS:] if 0 <= id < model.tokenizer.size).rstrip()
    opened = tail.endswith(format.opener) or begun.rfind(format.opener) > begun.rfind(format.closer)
    return Expected() if not opened and (begun or tail.endswith(format.closer)) else Expected(format, opened)


def _call_id(stem: "hashlib._Hash", params: SamplingParams, name: str, index: int) -> str:
    """It comes from the request, so that a seed replays it with the rest of the reply."""
    digest = stem.copy()
    digest.update(b"%d,%d,%d]" % (params.seed, params.choice, index))
    return f"call_{digest.hexdigest()[:24]}"
