"""The loads that compare.py runs: what one round sends, the figures that it gives, and their limit."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import count
from time import perf_counter
from typing import NamedTuple

import aiohttp

from baton.bench.client import start_reply, stream
from baton.bench.load.description import Lengths, Load
from baton.bench.load.generate import make_requests
from baton.bench.load.request import Piece, Request
from baton.bench.load.results import Result, Spread, Summary, Targets, summarize
from baton.bench.prompts import Dialect
from baton.bench.reply import Reply
from baton.bench.run import Run
from benchmarks.limits import Ceiling
from benchmarks.speculation import PROMPTS

SPEED = "tokens/s"
Figures = dict[str, float]  # less is better where the name ends in ms


class TrialError(Exception):
    """A server did not do the work, so it has no figure."""


@dataclass(frozen=True)
class Round:
    """One server's turn. Every server gets the same number and salt, and so the same requests."""

    session: aiohttp.ClientSession
    base_url: str
    dialect: Dialect
    number: int
    salt: str

    async def run(self, load: Load, targets: Targets | None = None) -> Summary:
        run, requests = Run(self.session, self.base_url, self.dialect, self.salt), make_requests(load)
        await run.send(requests, load.concurrency)
        if run.details:
            raise TrialError("; ".join(f"{reason}: {detail}" for reason, detail in run.details.items()))
        summary = summarize(run.results, targets)
        if summary.output_tokens != (wanted := sum(each.output_tokens for each in requests)):
            raise TrialError(f"it gave {summary.output_tokens} tokens of {wanted}")
        return summary


class Trial(NamedTuple):
    measure: Callable[[Round], Awaitable[Figures]]
    limit: Callable[[Ceiling], float] | None = None  # of SPEED


def fixed(requests: int, tokens_in: int, tokens_out: int, concurrency: int | None = None) -> Load:
    lengths = Lengths(tokens_in, tokens_in), Lengths(tokens_out, tokens_out)
    return Load(requests=requests, concurrency=concurrency, input_tokens=lengths[0], output_tokens=lengths[1])


def decode(tokens_out: int) -> Trial:
    async def measure(turn: Round) -> Figures:
        return _speed_after_first(await turn.run(fixed(1, 16, tokens_out)))

    return Trial(measure, lambda ceiling: (tokens_out - 1) / ceiling.decode_seconds(1, 16, tokens_out - 1))


def prefill(tokens_in: int = 1024) -> Trial:
    async def measure(turn: Round) -> Figures:
        return {SPEED: 1000 * tokens_in / _seen((await turn.run(fixed(1, tokens_in, 1))).ttft_ms).mean}

    return Trial(measure, lambda ceiling: tokens_in / ceiling.prefill_seconds(1, tokens_in))


def serve16(tokens_out: int) -> Trial:
    async def measure(turn: Round) -> Figures:
        return {SPEED: (await turn.run(fixed(16, 128, tokens_out))).output_tokens_per_second}

    def limit(ceiling: Ceiling) -> float:
        return 16 * tokens_out / (ceiling.prefill_seconds(16, 128) + ceiling.decode_seconds(16, 128, tokens_out - 1))

    return Trial(measure, limit)


def chat(tokens_out: int) -> Trial:
    """One prompt a round. A drafter needs real text, so the reply may stop early."""

    async def measure(turn: Round) -> Figures:
        messages = [{"role": "user", "content": PROMPTS["chat"][turn.number % len(PROMPTS["chat"])]}]
        dialect = Dialect("chat", turn.dialect.extended, turn.dialect.model, extra={"ignore_eos": None})
        reply = await stream(turn.session, turn.base_url + dialect.path, dialect.body(messages, tokens_out))
        _check(reply)
        return _speed_after_first(summarize([reply.result]))

    return Trial(measure)


def repeat(tokens_out: int) -> Trial:
    """16 seeded chats, one at a time and then all at once: how many get the same reply."""

    async def measure(turn: Round) -> Figures:
        fields: dict[str, object] = {"max_tokens": tokens_out, "temperature": 0.7, "seed": turn.number + 1}
        fields |= {"logprobs": True, "top_logprobs": 1}

        async def ask(question: str) -> tuple[str, list[float]]:
            body = fields | {"model": turn.dialect.model, "messages": [{"role": "user", "content": question}]}
            async with turn.session.post(f"{turn.base_url}/chat/completions", json=body) as response:
                if not response.ok:
                    raise TrialError(await response.text())
                (choice,) = (await response.json())["choices"]
            return choice["message"]["content"], [each["logprob"] for each in choice["logprobs"]["content"]]

        questions = [f"Say what you know about the number {16 * turn.number + place}." for place in range(16)]
        alone = [await ask(each) for each in questions]
        pairs = list(zip(alone, await asyncio.gather(*map(ask, questions)), strict=True))
        return {
            "same text, of 16": sum(first[0] == again[0] for first, again in pairs),
            "same logprobs too": sum(first == again for first, again in pairs),
        }

    return Trial(measure)


def goodput(load: Load, targets: Targets) -> Trial:
    async def measure(turn: Round) -> Figures:
        summary = await turn.run(replace(load, seed=turn.number), targets)
        return {
            "good requests/s": summary.goodput,
            "good requests, %": 100 * summary.good_share,
            "p90 first token, ms": _seen(summary.ttft_ms).p90,
            "p90 time per token, ms": _seen(summary.tpot_ms).p90,
            "p99 gap, ms": _seen(summary.gap_ms).p99,
        }

    return Trial(measure)


def interference(tokens_out: int, tokens_in: int = 1536) -> Trial:
    """A stream that ends is replaced, so that four run for as long as the long prompts take."""

    async def measure(turn: Round) -> Figures:
        streams: list[list[Reply]] = [[] for _ in range(4)]

        async def keep_running(place: int) -> None:
            for number in count():
                request = Request(place, 0, 0.0, (Piece(f"stream {place}.{number}", 16),), tokens_out)
                body = turn.dialect.body(turn.dialect.prompt(request, turn.salt), tokens_out)
                streams[place].append(reply := start_reply(body))
                await stream(turn.session, turn.base_url + turn.dialect.path, body, reply)
                if reply.result.output_tokens != tokens_out:
                    reply.fail(perf_counter(), "wrong length", f"{reply.result.output_tokens} tokens of {tokens_out}")
                if reply.result.error:
                    return

        async def until_each_has_a_token_after(moment: float) -> None:
            while True:
                for replies in filter(None, streams):
                    _check(replies[-1])
                if all(any(each.result.times and each.result.ended > moment for each in one) for one in streams):
                    return
                await asyncio.sleep(0.02)

        tasks = [asyncio.create_task(keep_running(place)) for place in range(len(streams))]
        try:
            await until_each_has_a_token_after(0)
            start = perf_counter()
            long_prompts = await turn.run(fixed(4, tokens_in, 1, concurrency=1))
            await until_each_has_a_token_after(end := perf_counter())
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        gaps = summarize([during(reply.result, start, end) for replies in streams for reply in replies]).gap_ms
        first = _seen(long_prompts.ttft_ms).mean
        return {"p99 gap, ms": _seen(gaps).p99, "median gap, ms": _seen(gaps).p50, "first token, ms": first}

    return Trial(measure)


def during(result: Result, start: float, end: float) -> Result:
    """The bursts on either side of each gap that overlaps the time from `start` to `end`."""
    part, times = Result(result.sent, result.input_tokens), result.times
    for index, (time, tokens) in enumerate(zip(times, result.counts, strict=True)):
        if times[min(index + 1, len(times) - 1)] > start and times[max(index - 1, 0)] < end:
            part.add(time, tokens)
    return part


def _speed_after_first(summary: Summary) -> Figures:
    return {SPEED: 1000 / _seen(summary.tpot_ms).mean}


def _seen(times: Spread | None) -> Spread:
    if times is None:
        raise TrialError("the whole reply came at once")
    return times


def _check(reply: Reply) -> None:
    if reply.result.error:
        raise TrialError(f"{reply.result.error}: {reply.detail}")
