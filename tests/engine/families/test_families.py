"""Every family, on a tiny checkpoint whose every tensor is random: as accurate as transformers, and exact."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, fields, is_dataclass, replace

import pytest
import torch

from benchmarks.random_model import write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.errors import LaunchError
from engine.families.config import ARCHITECTURES, load_config, parse_config
from engine.weights.checkpoint import Checkpoint
from tests.engine.families.support import EXACT, PROMPT, ROUNDING, float32_error, ours, theirs
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.fleet import Fleet
from tests.served import ALL_REMOTE, assert_all_pages_come_back, assert_same_bits, served

JOBS = mixed_jobs(count=8, new_tokens=14)
QUICK = {"granite 4 moe", "olmo3", "phi4 mini", "glm4 moe", "gpt-oss", "gemma2", "gemma4 edge", "gemma4 moe"}
QUICK |= {"qwen3.5 moe", "nemotron 3", "deepseek v3.2"}


@pytest.fixture(params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES])
def name(request):
    """The quick ones have every kind of part between them."""
    return request.param


def test_every_family_has_a_case():
    assert {ARCHITECTURES[each["architectures"][0]] for each in FAMILIES.values()} == set(ARCHITECTURES.values())


def test_it_is_as_near_to_float32_as_transformers_in_bfloat16_is(name, written):
    # In one prompt, a few tokens whose experts or keys are nearly tied would decide the mean.
    folder, prompts = written(name), [PROMPT[shift:] + PROMPT[:shift] for shift in range(0, len(PROMPT), 25)]
    truth = theirs(folder, torch.float32, *prompts)
    assert float32_error(ours(folder, **EXACT), folder) < ROUNDING
    our_error = (ours(folder, *prompts) - truth).abs().mean()
    their_error = (theirs(folder, torch.bfloat16, *prompts) - truth).abs().mean()
    print(f"{name}: {our_error / their_error:.2f} of their error")
    assert our_error <= their_error


@pytest.mark.slow_except("gpt-oss|gemma4 edge")
def test_published_keys_and_defaults_mean_what_transformers_saves(name, written, tmp_path):
    published, saved = parse_config(FAMILIES[name], FAMILIES[name]["architectures"][0]), load_config(written(name))
    assert (published.differences(saved), published.shapes) == ([], saved.shapes)
    assert published.arithmetic == saved.arithmetic
    assert ours(write_random_model(tmp_path, FAMILIES[name])).isfinite().all()  # as the GPU run writes it


def test_a_reply_is_the_same_however_it_is_computed(name, written):
    folder = written(name)
    with running(folder, disable_radix_cache=True) as engine:
        alone = [generate(engine, [job])[0] for job in JOBS]
    with running(folder, chunked_prefill_size=7, threads=3) as engine:
        assert generate(engine, JOBS) == alone
        assert (warm := generate(engine, JOBS)) == alone
        assert any(each.stats.cached_tokens for each in warm)
    is_hybrid = any(part.cache.state for part in load_config(folder).parts)
    small = {"max_total_tokens": 128, "page_size": 4, "max_rolling_pages": 24 if is_hybrid else None}
    assert (squeezed := replies_of(folder, JOBS, **small)) == alone
    assert any(each.stats.retractions for each in squeezed)
    other = written("llama" if is_hybrid else name, seed=1)  # a hybrid cannot draft
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(other)}
    assert (drafted := replies_of(folder, JOBS, **drafter, speculative_num_steps=3)) == alone
    assert 0 < sum(each.stats.accepted_tokens for each in drafted) < sum(each.stats.drafted_tokens for each in drafted)


@pytest.mark.slow
def test_int8_follows_the_reference_and_is_exact(name, written):
    folder, int8 = written(name), {"quantization": "int8"}
    defined = ours(folder, **int8, device="reference")
    assert (ours(folder, **int8) - defined).abs().mean() < (ours(folder) - defined).abs().mean()
    assert replies_of(folder, JOBS, **int8, chunked_prefill_size=7) == replies_of(folder, JOBS, **int8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [("--tp-size", 2), ("--prefill-tp-size", 2, "--dp-size", 2, "--enable-dp-attention")],
    ids=["one rank to two", "two ranks to pooled"],
)
def test_ranks_and_disaggregation_change_nothing(name, written, flags):
    with Fleet(written(name), *ALL_REMOTE, "--threads", 1, *flags) as fleet:
        assert_same_bits(served(fleet, JOBS), replies_of(written(name), JOBS))
        assert_all_pages_come_back(fleet)
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0


@pytest.mark.slow
def test_a_failover_changes_nothing(name, written):
    jobs = mixed_jobs(count=8, new_tokens=400)
    flags = "--prefill-workers", 0, "--decode-workers", 2, "--max-running-requests", 1, "--threads", 1
    with Fleet(written(name), *flags) as fleet, ThreadPoolExecutor(1) as pool:
        replies = pool.submit(served, fleet, jobs)
        busy = fleet.wait_until(lambda: next((each for each in fleet.workers() if each["running"]), None))
        os.kill(busy["pid"], signal.SIGKILL)
        infos = replies.result(120)
    assert_same_bits(infos, replies_of(written(name), jobs))
    assert any(info["num_failovers"] for info in infos)


# What cannot stay when a feature goes, and what means nothing by itself.
GO_WITH = {
    "q_norm": ["k_norm"],
    "sigmoid": ["choice_bias", "groups", "kept_groups"],
    "groups": ["kept_groups"],
    "kind": ["factor"],
    "partial_rotary_factor": ["kind"],
}
RESTATED = {"original_positions", "pair_factors"}


def features(value):
    """(class, field) for everything in a spec that is not at its default."""
    if isinstance(value, tuple):
        return {feature for each in value for feature in features(each)}
    own = [each for each in fields(value) if each.compare] if is_dataclass(value) else []
    found = {(type(value), each) for each in own if each.default not in (MISSING, getattr(value, each.name))}
    return found | features(tuple(getattr(value, each.name) for each in own))


def without(value, kind, field):
    if isinstance(value, tuple):
        return tuple(without(each, kind, field) for each in value)
    if not is_dataclass(value):
        return value
    changes = {each.name: without(getattr(value, each.name), kind, field) for each in fields(value) if each.compare}
    gone = [field.name, *GO_WITH.get(field.name, [])] if type(value) is kind else []
    return replace(value, **changes | {each.name: each.default for each in fields(value) if each.name in gone})


@pytest.mark.slow
def test_without_any_one_feature_it_would_not_be(name, written, monkeypatch):
    folder, prompt, unnoticed = written(name), PROMPT[:44], []
    spec, truth = load_config(folder), theirs(folder, torch.float32, prompt)
    monkeypatch.setattr(Checkpoint, "finish", lambda self: "")  # or a tensor that is left over would give it away
    removable = [(kind, field) for kind, field in features(spec) if field.name not in RESTATED]
    for kind, field in removable:
        changed = without(spec, kind, field)
        assert replace(changed, stored_as="").arithmetic != replace(spec, stored_as="").arithmetic
        monkeypatch.setattr("engine.assemble.load_config", lambda folder, changed=changed: changed)
        try:
            if (ours(folder, prompt, **EXACT) - truth).abs().max() < 10 * ROUNDING:
                unnoticed.append(field.name)
        except LaunchError as error:
            assert "lacks the tensor" in str(error) or "has shape" in str(error)
    assert removable and unnoticed == []
