"""Turns a request's jobs into choices: all of them or none, and without holding up other streams."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from disagg.routing.record import Submission
from engine.errors import RequestError
from server.generation.choice import Choice
from server.generation.sampling import Job
from server.http.gate import Exchange
from server.service import Service

_TOKENS_PER_ROUND = 1 << 16  # about 10 ms of the event loop
_TOKENS_PER_JOB = 256  # what a job costs apart from its prompt
_CHARACTERS_PER_TOKEN = 64  # of a grammar, which is only copied


async def admit(service: Service, exchange: Exchange, jobs: list[Job], arrived: float, choices: list[Choice]) -> None:
    """Submit the jobs into `choices`, which the caller closes whether or not this raises."""
    router, tokens = service.router, sum(job.length for job in jobs)
    if tokens > (limit := service.request_token_limit):
        raise RequestError("prompt", f"asks for {tokens} tokens (prompt tokens times n); the limit is {limit}")
    # A bad prompt late in a batch must not start the earlier ones.
    for index, batch in enumerate(_batches([job for job in jobs[1:] if job.params.choice == 0])):
        if index:
            await asyncio.sleep(0)
        for job in batch:
            router.check(job.prompt, job.params, job.resumed)
    exchange.hold(len(jobs), tokens)
    is_aborted = False
    for index, batch in enumerate(_batches(jobs)):
        if index:
            await asyncio.sleep(0)
            is_aborted = is_aborted or _were_aborted(choices)
        for job in batch:
            choices.append(_submit(service, exchange.id, job, choices, arrived))
            if is_aborted:  # the abort was meant for these too
                choices[-1].stream.close()
        exchange.hold(len(jobs) - len(choices), tokens)  # the router counts the others now


def _submit(service: Service, trace: str, job: Job, earlier: list[Choice], arrived: float) -> Choice:
    params, scorer = job.params, None
    if params.choice and params.score_from is not None:  # scoring bypasses the cache, so only the first sample does it
        params, scorer = replace(params, score_from=None), earlier[-params.choice].stream
    submission = Submission(job.id, job.prompt, params, job.cache_salt, job.resumed, trace, job.aliases)
    stream = service.router.submit(submission)
    return Choice(len(earlier), job, stream, service.model.tokenizer, service.metrics.latencies, arrived, scorer)


def _were_aborted(choices: list[Choice]) -> bool:
    reasons = {choice.stream.finish and choice.stream.finish.reason for choice in choices}
    return "abort" in reasons and None not in reasons


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    start = cost = 0
    for end, job in enumerate(jobs, 1):
        params = job.params
        cost += job.length + _TOKENS_PER_JOB + len(params.logit_bias) + len(params.probe_ids)
        cost += len(params.grammar.source) // _CHARACTERS_PER_TOKEN if params.grammar else 0
        if cost >= _TOKENS_PER_ROUND or end == len(jobs):
            yield jobs[start:end]
            start, cost = end, 0
