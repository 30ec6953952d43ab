"""The core by itself, as an API that is not HTTP uses it."""

import asyncio
import gc
import random
import weakref
from contextlib import closing

import pytest

from engine.errors import RequestError
from engine.request import SamplingParams, Token
from server.errors import GenerationFailed
from server.generation.chat import chat_requests
from server.generation.choice import usage_of
from server.generation.conversation import Conversation
from server.generation.generation import Generation
from server.generation.sampling import SamplingFields, TokenizedRequest
from server.protocol.events import Arguments, CallStarted, End, Output, Reasoning, Text, Usage
from server.service import Ticket
from server.text.detokenizer import TextOptions
from server.tools.formats import HERMES
from server.turns import STREAMS_PER_ROUND
from tests.checkpoints import EOS
from tests.server.dialects import served_model, tool
from tests.server.scripted import emit, scripted_service

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(30)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def service(tmp_path):
    return scripted_service(served_model(tmp_path, "may think"), max_reply_logprobs=100)


async def started(service, reqs):
    await (generation := Generation(service, Ticket(service, ""), reqs)).start()
    return closing(generation)


def samples(count, stop=(), **params):
    text = TextOptions(stop)
    return [TokenizedRequest("", [5, 6], SamplingParams(choice=each, **params), text) for each in range(count)]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_conversation_gives_its_events_in_the_order_of_the_text(service, streamed):
    model, conversation = service.model, Conversation(messages=[{"role": "user", "content": "Hi"}], tools=[tool("f")])
    (req,) = chat_requests(model, conversation, SamplingFields(), 4096, id="id")
    ids = [*model.tokenizer.encode(f"<think>So</think>Yes{HERMES.written('f', '{}')}Done"), EOS]
    with await started(service, [req]) as generation:
        emit(service.fleet.records[0], ids, "stop")
        (delta,) = [each async for each in generation.stream()] if streamed else await generation.whole(id)
        assert usage_of(generation.choices) == Usage(len(req.prompt), 0, len(ids), 4)
    thought, said, call, *arguments, after, end = delta.events
    assert (thought, said, after, end) == (Reasoning("So"), Text("Yes"), Text("\nDone"), End("tool_calls", EOS))
    assert (type(call), call.name, {type(each) for each in arguments}) == (CallStarted, "f", {Arguments})
    assert Output.of(delta.events).calls[0].arguments == "{}"
    assert (service.held_places, service.held_tokens, service.metrics.generated_tokens) == (0, 0, len(ids))


async def test_a_stop_string_ends_its_record_at_once_and_closing_ends_the_rest(service):
    with await started(service, samples(2, stop=("b",))) as generation:
        first, second = service.fleet.records
        emit(first, service.model.tokenizer.encode("abc"))
        assert (await anext(generation.stream())).events == [Text("a"), End("stop", "b")]
        assert first.finish and not second.finish
    assert second.finish.reason == "abort"


async def test_a_sample_waits_for_its_scorer_and_then_needs_no_news_of_its_own(service):
    with await started(service, samples(2, score_from=1)) as generation:
        scorer, other = service.fleet.records
        emit(other, [5], "length")
        asyncio.get_running_loop().call_later(0.01, lambda: emit(scorer, [6], "length", scores=[Token(6, -2.0)]))
        seen = [(delta.choice.index, list(delta.choice.scores)) async for delta in generation.stream()]
    assert sorted(seen) == [(0, [Token(6, -2.0)]), (1, [Token(6, -2.0)])]


async def test_a_sample_ends_with_a_scorer_that_never_scored(service):
    with await started(service, samples(2, score_from=1)) as generation:
        scorer, other = service.fleet.records
        service.fleet.close(scorer)
        emit(other, [5], "length")
        _, delta = await generation.whole(id)
    assert (delta.tokens, delta.events) == ([], [End("abort", None)])


async def test_too_many_logprobs_end_a_record_that_nobody_is_reading(service):
    with await started(service, samples(1, top_logprobs=10)) as generation:
        emit(record := service.fleet.records[0], [5] * 10)
        await asyncio.sleep(0)
        assert (record.finish, service.open_logprobs) == (None, 100)
        emit(record, [5])
        await asyncio.sleep(0)
        assert record.finish
        with pytest.raises(RequestError, match="--max-reply-logprobs"):
            await generation.whole(id)
    assert service.open_logprobs == 0


async def test_a_lost_reply_is_an_error_that_names_no_status(service):
    with await started(service, samples(1)) as generation, pytest.raises(GenerationFailed):
        emit(service.fleet.records[0], [5], "error")
        await generation.whole(id)


async def test_many_choices_take_a_rounds_share_at_a_time(service):
    rounds, done = [0], asyncio.Event()

    def next_round():
        rounds.append(0)
        return done.is_set() or asyncio.get_running_loop().call_soon(next_round)

    with await started(service, samples(3 * STREAMS_PER_ROUND)) as generation:
        for record in service.fleet.records:
            emit(record, [5], "length")
        next_round()
        async for _ in generation.stream():
            rounds[-1] += 1
    done.set()
    assert [each for each in rounds if each] == [STREAMS_PER_ROUND] * 3


@pytest.mark.parametrize("seed", range(20))
async def test_no_order_of_outputs_and_slow_reads_loses_a_wake_up(service, seed):
    rng, seen = random.Random(seed), {}

    async def dawdle():
        for _ in range(rng.choice([0, 0, 1, 3])):
            await asyncio.sleep(0)

    async def work(record, scores):
        for ids, reason in [([], None)] * rng.randrange(2) + [([5], None)] * 2 + [([6], "length")]:
            await dawdle()
            emit(record, ids, reason, scores=scores if ids and not record.tokens else [])

    async def read(generation):
        await generation.accepted()
        async for delta in generation.stream():
            seen.setdefault(delta.choice.index, []).extend(token.id for token in delta.tokens)
            await dawdle()

    count = rng.choice([1, 3, STREAMS_PER_ROUND + 3])
    with await started(service, samples(count, score_from=1)) as generation:
        records = service.fleet.records
        tasks = [read(generation), *(work(each, [Token(6, -2.0)] * (each is records[0])) for each in records)]
        await asyncio.wait_for(asyncio.gather(*rng.sample(tasks, len(tasks))), 20)
    assert seen == {index: [5, 5, 6] for index in range(count)}


async def test_a_closed_generation_is_freed_without_the_collector(service, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with await started(service, samples(2)) as generation:
        freed = weakref.ref(generation)
    service.fleet.records.clear()
    del generation
    assert freed() is None
