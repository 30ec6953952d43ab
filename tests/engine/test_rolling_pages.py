"""Windows and recurrent state in a real engine: a few rolling pages give the bits that unlimited memory does."""

import random

import pytest

from engine.errors import LaunchError
from engine.parts.cache_layout import CacheLayout
from engine.request import SamplingParams
from tests.checkpoints import tiny_family
from tests.engines import generate, mixed_jobs, replies_of, running

LONG = [(random.Random(0).choices(range(256), k=300), SamplingParams(max_new_tokens=150, seed=1, top_logprobs=2))]


@pytest.mark.slow_except("edge")
@pytest.mark.parametrize("name", ["gemma4 edge", "gemma3", "gpt-oss", "olmo3", "mistral"])
def test_freeing_a_windows_old_pages_changes_no_bit(name, tmp_path, monkeypatch):
    folder, jobs = tiny_family(tmp_path, name), LONG + mixed_jobs(count=5, new_tokens=8)
    with running(folder, max_rolling_pages=5) as engine:
        engine.executor.space.rolling.pages.fill_(float("nan"))
        freed = generate(engine, jobs)
        assert engine.limits.window == 21 and len(freed[0].tokens) == 150
        page_bytes = engine.executor.page_bytes, engine.executor.rolling_page_bytes
    monkeypatch.setattr("engine.assemble.cache_layout", lambda config, *_: CacheLayout(config.page_width))
    with running(folder) as engine:
        assert generate(engine, jobs) == freed
        assert not engine.limits.rolling_pages and engine.executor.page_bytes == sum(page_bytes) > page_bytes[0]


@pytest.mark.slow_except("qwen3.5")
@pytest.mark.parametrize("name", ["qwen3.5", "granite 4 h"])
def test_a_reply_goes_on_from_a_snapshot_that_drafts_passed(name, tmp_path):
    folder, repeats = tiny_family(tmp_path, name), SamplingParams(60, temperature=0.9, logit_bias={5: 30, 6: 29})
    with running(folder, max_rolling_pages=6, speculative_algorithm="NGRAM", speculative_num_steps=3) as engine:
        engine.executor.space.rolling.pages.fill_(float("nan"))
        (first,) = generate(engine, [(prompt := LONG[0][0][:41], repeats)])
        (second,) = generate(engine, turn := [(prompt + first.ids + prompt[:9], repeats)])
    assert 0 < first.stats.accepted_tokens < first.stats.drafted_tokens and second.stats.cached_tokens == 96
    assert [second] == replies_of(folder, turn, disable_radix_cache=True)


def test_a_recurrent_model_is_refused_as_a_drafter(tmp_path):
    folder = tiny_family(tmp_path, "qwen3.5")
    with pytest.raises(LaunchError, match="recurrent layers cannot be a STANDALONE drafter"):
        replies_of(folder, [], speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))
