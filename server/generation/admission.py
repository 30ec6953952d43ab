"""Turns a call's tokenized requests into choices: all of them or none, and without holding up other streams."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial

from msgspec.structs import replace

from disagg.routing.record import Record, Submission
from engine.errors import RequestError
from server.generation.choice import Choice
from server.generation.sampling import TokenizedRequest
from server.limits import MAX_REQUEST_TOKENS
from server.service import Service, Ticket

OnChange = Callable[[int, Record], object]  # given the index of the choice

_TOKENS_PER_ROUND = 1 << 16  # about 10 ms of the event loop
_TOKENS_PER_REQ = 256  # what a request costs apart from its prompt
_CHARACTERS_PER_TOKEN = 64  # of a grammar, which is only copied


async def admit(
    service: Service,
    ticket: Ticket,
    reqs: list[TokenizedRequest],
    choices: list[Choice],
    on_change: OnChange,
    is_repeat: bool = False,
) -> None:
    """Submit the requests into `choices`, which the caller closes whether or not this raises.

    A repeat's ids may be in use, so the fleet knows them only as aliases.
    """
    tokens = sum(req.length for req in reqs)
    if tokens > (limit := min(MAX_REQUEST_TOKENS, service.settings.admission.max_queued_tokens)):
        raise RequestError("prompt", f"asks for {tokens} tokens (prompt tokens times n); the limit is {limit}")
    # A bad prompt late in a batch must not start the earlier ones.
    async for batch in _in_batches([req for req in reqs[1:] if req.params.choice == 0]):
        for req in batch:
            service.fleet.check(req.prompt, req.params, req.resumed)
    # A call's choices all get one content, even if its name is reloaded while they are submitted.
    adapters = {name: service.adapter_id(name, "lora_path") for name in {req.adapter for req in reqs}}
    ticket.hold(len(reqs), tokens)
    is_aborted, suffix = False, f"~{secrets.token_hex(4)}" if is_repeat else ""
    with service.fleet.keeping(adapters.values()):
        async for batch in _in_batches(reqs):
            is_aborted = is_aborted or _were_aborted(choices)
            for req in batch:
                choices.append(_submit(service, ticket.id, req, adapters[req.adapter], suffix, choices, on_change))
                if is_aborted:  # the abort was meant for these too
                    service.fleet.close(choices[-1].record)
            ticket.hold(len(reqs) - len(choices), tokens)  # the router counts the others now


def _submit(
    service: Service,
    trace: str,
    req: TokenizedRequest,
    adapter: str,
    suffix: str,
    earlier: list[Choice],
    on_change: OnChange,
) -> Choice:
    params, scorer = replace(req.params, adapter=adapter) if adapter else req.params, None
    if params.choice and params.score_from is not None:  # scoring bypasses the cache, so only the first sample does it
        params, scorer = replace(params, score_from=None), earlier[-params.choice].record
    id, aliases = req.id + suffix, (req.id, *req.aliases) if suffix else req.aliases
    submission = Submission(id, req.prompt, params, req.cache_salt, req.resumed, trace, aliases, req.priority)
    record = service.fleet.submit(submission, partial(on_change, len(earlier)))
    return Choice(len(earlier), req, record, service.model.tokenizer, scorer)


def _were_aborted(choices: list[Choice]) -> bool:
    reasons = {choice.record.finish and choice.record.finish.reason for choice in choices}
    return "abort" in reasons and None not in reasons


async def _in_batches(reqs: list[TokenizedRequest]) -> AsyncIterator[list[TokenizedRequest]]:
    """With a round of the event loop between them."""
    start = cost = 0
    for end, req in enumerate(reqs, 1):
        params = req.params
        cost += req.length + _TOKENS_PER_REQ + len(params.logit_bias) + len(params.probe_ids)
        cost += len(params.grammar.source) // _CHARACTERS_PER_TOKEN if params.grammar else 0
        if cost >= _TOKENS_PER_ROUND or end == len(reqs):
            if start:
                await asyncio.sleep(0)
            yield reqs[start:end]
            start, cost = end, 0
