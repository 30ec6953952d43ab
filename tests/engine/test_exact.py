"""A reply depends on the request alone: turn anything on or off, and compare bits."""

import pytest
from msgspec.structs import replace

from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import SMALL_MODEL

VARIANTS = [
    {},
    {"chunked_prefill_size": 7},
    {"chunked_prefill_size": 64, "max_running_requests": 3},
    {"threads": 1},
    {"threads": 3},
    {"disable_overlap_schedule": True},
    {"disable_graph": True},
    {"disable_radix_cache": True},
]


@pytest.fixture(scope="module", params=["SmolLM2", "windowed", "int8", "reference"])
def case(request, tmp_path_factory):
    """The model, its settings, the jobs, and what each gives when it runs alone on a cold cache."""
    if request.param == "SmolLM2":
        model, settings, jobs = SMALL_MODEL, {}, mixed_jobs(vocab=49152, longest=70, new_tokens=22)
    elif request.param == "windowed":
        model, settings = tiny_model(tmp_path_factory.mktemp("model"), "Mistral", sliding_window=150), {}
        jobs = mixed_jobs(longest=400, new_tokens=40)
    elif request.param == "int8":
        model, settings = tiny_model(tmp_path_factory.mktemp("model"), "Qwen3Moe"), {"quantization": "int8"}
        jobs = mixed_jobs()
    else:
        model, settings = tiny_model(tmp_path_factory.mktemp("model"), "Qwen3"), {"device": "reference"}
        jobs = mixed_jobs(longest=40, new_tokens=12)
    with running(model, disable_radix_cache=True, **settings) as engine:
        return model, settings, jobs, [generate(engine, [job])[0] for job in jobs]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.slow_except("windowed|^reference-{}")
def test_among_sixteen_others(case, variant):
    model, settings, jobs, alone = case
    assert replies_of(model, jobs, **settings, **variant) == alone


@pytest.mark.slow_except("windowed|reference")
def test_with_a_warm_cache(case):
    model, settings, jobs, alone = case
    with running(model, **settings) as engine:
        generate(engine, jobs)
        warm = generate(engine, jobs)
    assert warm == alone
    whole_pages = [0 if params.score_from else (len(prompt) - 1) // 16 * 16 for prompt, params in jobs]
    assert [reply.stats.cached_tokens for reply in warm] == whole_pages
    assert sum(whole_pages) > 0


@pytest.mark.slow_except("windowed|reference")
def test_under_retraction(case):
    model, settings, jobs, alone = case
    longest = max(len(prompt) + params.max_new_tokens for prompt, params in jobs)
    with running(model, **settings, max_total_tokens=longest + 48, page_size=4 if settings else 16) as engine:
        squeezed = generate(engine, jobs)
    assert engine.scheduler.counters["rebootstraps"] == sum(reply.stats.retractions for reply in squeezed) > 0
    assert squeezed == alone


def test_a_reply_can_be_resumed_from_its_tokens(tiny):
    """Pages written while decoding hold the same bits as pages written from a prompt."""
    prompt, params = [1, 2, 3], SamplingParams(max_new_tokens=60, seed=4)
    with running(tiny) as engine:
        (first,) = generate(engine, [(prompt, params)])
        longer = (prompt + first.ids[:50], replace(params, max_new_tokens=10))
        (warm,) = generate(engine, [longer])
    assert warm.stats.cached_tokens == 48
    assert warm.tokens == replies_of(tiny, [longer])[0].tokens == first.tokens[50:]


def test_the_seed_and_the_choice_each_change_the_reply(tiny):
    keys = [(0, 0), (1, 0), (0, 1), (2**32, 0), (-1, 0), (0, 0), (2**64 - 1, 0)]
    jobs = [([1], SamplingParams(max_new_tokens=12, seed=seed, choice=choice)) for seed, choice in keys]
    ids = [tuple(reply.ids) for reply in replies_of(tiny, jobs)]
    assert len(set(ids[:5])) == 5
    assert (ids[5], ids[6]) == (ids[0], ids[4])


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-9])
def test_a_vanishing_temperature_is_greedy(tiny, temperature):
    jobs = [([1], SamplingParams(max_new_tokens=8, temperature=each)) for each in (0, temperature)]
    greedy, cold = replies_of(tiny, jobs)
    assert cold.ids == greedy.ids


def test_a_request_with_every_token_banned_fails_alone(tmp_path):
    model = tiny_model(tmp_path, vocab_size=200, eos_token_id=None)
    healthy = ([1, 2], SamplingParams(max_new_tokens=8))
    banned = ([3], SamplingParams(max_new_tokens=8, min_new_tokens=2, stop_token_ids=tuple(range(200))))
    failed, neighbour = replies_of(model, [banned, healthy])
    assert (failed.finish.reason, failed.tokens) == ("error", [])
    assert [neighbour] == replies_of(model, [healthy])
