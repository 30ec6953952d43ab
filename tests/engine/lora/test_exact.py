"""A reply depends on its adapter's content, and on nothing else about adapters."""

import pytest

from benchmarks.tiny_families import FAMILIES
from engine.families.config import parse_config
from tests.adapters import opened, plain_adapter, with_adapters
from tests.compat.seeded import write_tensors
from tests.engines import generate, mixed_jobs, replies_of, running
from tests.heads import drafter_settings

JOBS = mixed_jobs(count=12, new_tokens=10)
EVERYTHING = [""]  # of `targets`


def seeded(folder, family, seed=0):
    config = FAMILIES[family]
    return write_tensors(folder, config, parse_config(config, config["architectures"][0]).shapes, seed)


def three_adapters(model, folder):
    shapes = {"rank": 3, "targets": EVERYTHING}, {"rank": 20}, {"rank": 8, "targets": ["v_proj", "up_proj"]}
    return [plain_adapter(model, folder / f"adapter {seed}", seed, **shape) for seed, shape in enumerate(shapes)]


def adapted(engine, adapters):
    return with_adapters(JOBS, [*(opened(engine, each) for each in adapters), ""])


def together(model, adapters, **settings):
    with running(model, **settings) as engine:
        return generate(engine, adapted(engine, adapters))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen3 moe", {}),
        ("deepseek v3.2", {}),
        ("gemma4 edge", {}),
        ("nemotron 3", {}),
        *(("qwen3 moe", {"quantization": each}) for each in ("int8", "int4")),
    ],
    ids=str,
)
@pytest.mark.slow_except(r"qwen3 moe-\{\}")
def test_replies_are_the_same_alone_and_among_other_adapters(family, settings, tmp_path):
    adapters = three_adapters(model := seeded(tmp_path / "model", family), tmp_path)
    alone = {"max_running_requests": 1, "max_loras_per_batch": 1, "max_lora_rank": 20, "threads": 1}
    with running(model, **settings, **alone, disable_radix_cache=True) as engine:
        expected = generate(engine, adapted(engine, adapters))
        assert engine.executor.slots.fills == 9
    with running(model, **settings, chunked_prefill_size=50) as engine:
        base = generate(engine, JOBS)
        assert "memory" not in vars(engine.executor.slots), "a step without adapters has touched the slots"
        assert generate(engine, adapted(engine, adapters)) == expected
        assert generate(engine, JOBS) == base and engine.executor.slots.fills == 3
    assert [ours == plain for ours, plain in zip(expected, base, strict=True)] == [False, False, False, True] * 3


@pytest.fixture(scope="module")
def adapters(target, tmp_path_factory):
    return three_adapters(target, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def expected(target, adapters):
    return together(target, adapters)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"max_loras_per_batch": 2}, {"enable_lora": True, "disable_graph": True}, {"max_total_tokens": 192}],
    ids=str,
)
def test_slots_graphs_and_the_pool_change_nothing(target, adapters, expected, settings):
    assert together(target, adapters, **settings) == expected


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["NGRAM", "STANDALONE", "EAGLE3"])
def test_a_drafter_changes_nothing(target, adapters, expected, drafter, tmp_path):
    replies = together(target, adapters, **drafter_settings(drafter, tmp_path), speculative_num_steps=2)
    assert replies == expected and replies[6].stats.accepted_tokens > 0


def test_adapters_outlive_an_update_of_the_base_model(tmp_path):
    first, second = (seeded(tmp_path / f"model {seed}", "llama", seed) for seed in range(2))
    adapters = three_adapters(first, tmp_path)
    with running(first) as engine:
        before = generate(engine, jobs := adapted(engine, adapters))
        weights = second / "model.safetensors"
        engine.replace_weights(weights, engine.weights.examine(weights, lambda numbers: None), lambda: None)
        assert before != generate(engine, jobs) == together(second, adapters)


def test_an_adapter_that_adds_zeros_gives_the_base_models_replies(target, tmp_path):
    assert together(target, [plain_adapter(target, tmp_path, size=0, targets=EVERYTHING)]) == replies_of(target, JOBS)
