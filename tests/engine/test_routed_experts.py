"""An engine's routed experts are those that transformers chooses, however they were computed."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from benchmarks.random_model import write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.execute.expert_log import ExpertLog
from engine.families.config import load_config
from engine.parts.routing_layout import RoutingLayout
from engine.request import SamplingParams
from engine.schedule.expert_cache import ExpertCache
from engine.schedule.sequence import ExpertRows
from tests.adapters import opened, plain_adapter
from tests.checkpoints import tiny_family
from tests.engines import generate, mixed_jobs, replies_of, running

PROMPT = random.Random(0).choices(range(256), k=37)
ASKING = SamplingParams(4, experts_from=0)
PLAIN_JOBS = mixed_jobs(count=9, new_tokens=14)
JOBS = [
    (prompt, replace(params, experts_from=(0, 0, None, len(prompt) // 2, len(prompt))[index % 5]))
    for index, (prompt, params) in enumerate(PLAIN_JOBS)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A dense layer, then two with experts."""
    return tiny_family(tmp_path_factory.mktemp("experts"), "glm4 moe")


@pytest.fixture(scope="module")
def expected(model):
    with running(model, disable_radix_cache=True, disable_graph=True, disable_overlap_schedule=True) as engine:
        return [generate(engine, [job])[0] for job in JOBS]


def unpacked(folder, reply):
    return RoutingLayout.of(load_config(folder)).unpack(reply.experts, len(reply.experts))


def their_experts(folder, tokens, shape):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    theirs, chosen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain), np.zeros(shape, int)

    def note(layer, module, inputs):
        chosen[:, layer] = inputs[1].sort().values

    for name, module in theirs.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(partial(note, int(name.split(".")[2])))
    with torch.no_grad():
        theirs(torch.tensor([tokens]), use_cache=False)
    return chosen


@pytest.mark.parametrize("name", ["qwen3 next", "deepseek v3", "gpt-oss", "nemotron 3", "gemma4 moe", "mixtral"])
@pytest.mark.slow_except("deepseek")
def test_each_token_but_the_last_has_the_experts_that_transformers_gives_it(name, tmp_path):
    folder = tiny_family(tmp_path, name)
    (reply,) = replies_of(folder, [(PROMPT, ASKING)], device="reference", dtype="float32", chunked_prefill_size=16)
    ours = unpacked(folder, reply)
    assert len(ours) == len(PROMPT) + 3 and len(np.unique(ours, axis=0)) > 5
    assert ours.tolist() == their_experts(folder, PROMPT + reply.ids[:-1], ours.shape).tolist()


def test_asking_changes_no_reply_and_those_who_do_not_ask_copy_nothing(model, expected, monkeypatch):
    monkeypatch.delattr(ExpertLog, "download")
    assert replies_of(model, PLAIN_JOBS) == [type(each)(each.tokens, each.scores, each.finish) for each in expected]
    for (prompt, params), reply in zip(JOBS, expected, strict=True):
        rows = 0 if params.experts_from is None else len(prompt) + len(reply.tokens) - 1 - params.experts_from
        assert len(unpacked(model, reply)) == rows


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({"chunked_prefill_size": 7}, "cached_tokens"),
        ({"max_total_tokens": 112, "page_size": 4}, "rebootstraps"),
        ({"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}, "spec_accepted_tokens"),
    ],
    ids=str,
)
def test_rows_are_the_same_in_a_batch_whatever_befalls_it(model, expected, settings, counter):
    with running(model, **settings) as engine:
        assert generate(engine, JOBS) == generate(engine, JOBS) == expected
        assert engine.scheduler.counters[counter]


def test_a_prompt_is_computed_once_for_those_who_ask_and_so_is_a_reply_for_the_next_turn(model):
    with running(model, page_size=4) as engine:
        generate(engine, [(PROMPT, SamplingParams(1))])  # whose pages have no rows
        group = generate(engine, [(PROMPT, replace(ASKING, max_new_tokens=12, seed=seed)) for seed in range(3)])
        assert [each.stats.cached_tokens for each in group] == [0, 36, 36]
        assert len({unpacked(model, each)[: len(PROMPT)].tobytes() for each in group}) == 1
        turn = PROMPT + group[1].ids + [1, 2], replace(ASKING, max_new_tokens=0)
        (warm,) = generate(engine, [turn])
    (cold,) = replies_of(model, [turn])
    assert (warm, warm.stats.cached_tokens, cold.stats.cached_tokens) == (cold, 48, 0)
    assert len(unpacked(model, warm)) == 50 and warm.experts.startswith(group[1].experts)


@pytest.mark.slow
def test_an_adapter_has_rows_of_its_own(model, tmp_path):
    with running(model, page_size=4) as engine:
        adapted = PROMPT, replace(ASKING, adapter=opened(engine, plain_adapter(model, tmp_path, targets=["v_proj"])))
        (base,), (cold,), (warm,) = (generate(engine, [job]) for job in ((PROMPT, ASKING), adapted, adapted))
    assert (warm, warm.stats.cached_tokens) == (cold, 36)
    assert unpacked(model, cold)[:36].tolist() != unpacked(model, base)[:36].tolist()


def test_the_cache_of_rows_keeps_within_its_bytes():
    cache, rows = ExpertCache(page_size=2, capacity=3000), ExpertRows(0)
    rows.add_computed(0, (bytes(500),) * 10)
    for place in range(5):
        cache.seal(rows, place, b"%d" % place)
    assert list(cache._pages) == [b"3", b"4"]


@pytest.mark.slow
def test_more_than_256_experts_keep_their_ids(tmp_path):
    shape = {"num_local_experts": 260, "num_hidden_layers": 1, "intermediate_size": 2}
    folder = write_random_model(tmp_path, FAMILIES["mixtral"] | shape)
    (reply,) = replies_of(folder, [(list(range(200)), SamplingParams(0, experts_from=0))], device="reference")
    assert 256 <= unpacked(folder, reply).max() < 260
