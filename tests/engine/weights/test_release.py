"""An engine that has released its memory gives the same bits afterwards, or says that it cannot."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from engine.errors import LaunchError
from engine.request import Request
from tests.adapters import opened, plain_adapter, with_adapters
from tests.checkpoints import tiny_family, tiny_model
from tests.disagg.weights.test_drafters import STEPS, outcomes
from tests.engines import Reply, generate, mixed_jobs, replies_of, running
from tests.heads import drafter_settings
from tests.mappings import mapping_at
from tests.quantized import write_quantized

JOBS = mixed_jobs(count=3, new_tokens=8)
BOTH = "weights", "kv_cache"


def idle(*arguments):
    pass


def release(engine, tags=BOTH):
    for tag in tags:
        engine.check_memory(tag, idle)
        engine.release_memory(tag, idle)


def resume(engine):
    engine.check_memory(None, idle)
    engine.resume_memory(idle)


def update(engine, path):
    engine.replace_weights(path, engine.weights.examine(path, idle), idle)


def zero_share(tensor):
    return (tensor == 0).float().mean()


@pytest.mark.slow_except("tied")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        pytest.param(lambda folder: tiny_model(folder, "Qwen2", tie_word_embeddings=True), {}, id="tied"),
        pytest.param(tiny_model, {"disable_weight_sharing": True, "quantization": "int8"}, id="private"),
        pytest.param(tiny_model, {"device": "reference"}, id="reference"),
        pytest.param(lambda folder: write_quantized(folder, "gptq act-order")[0], {}, id="quantized"),
        pytest.param(lambda folder: tiny_family(folder, "qwen3 next"), {}, id="recurrent"),
    ],
)
def test_running_requests_go_on_with_the_same_bits(make, settings, tmp_path):
    with running(make(tmp_path), **settings) as engine:
        expected, replies = generate(engine, JOBS), [Reply() for _ in JOBS]
        for index, (prompt, params) in enumerate(JOBS):
            engine.scheduler.add(Request(str(index), prompt, len(prompt), params, arrival=index))
        for _ in range(3):
            engine.loop.step()
        engine.loop.settle()
        embedding, pages = next(iter(engine.weights.loader.matrices.values())).data, engine.executor.space.kv.pages
        assert zero_share(embedding) < 0.5 and pages.any()
        release(engine)
        assert zero_share(embedding) > 0.8 and not pages.any() and not mapping_at(embedding).inode
        resume(engine)
        for _ in range(100):
            engine.loop.step()
        for output in engine.scheduler.take_outputs():
            replies[int(output.id)].take(output)
        assert replies == expected and engine.scheduler.counters["rebootstraps"]


@pytest.mark.slow_except("EAGLE3")
@pytest.mark.parametrize("name", ["EAGLE3", "DFLASH", "STANDALONE"])
def test_a_launched_drafter_comes_back_beside_launched_or_updated_weights(name, target, tmp_path):
    with running(target, **drafter_settings(name, tmp_path) | STEPS) as engine:
        expected = outcomes(engine)
        release(engine), resume(engine)
        assert outcomes(engine) == expected
        release(engine), update(engine, target / "model.safetensors"), resume(engine)
        assert outcomes(engine) == expected


def test_an_adapters_slot_is_freed_and_filled_again(tiny, tmp_path):
    with running(tiny) as engine:
        jobs = with_adapters(JOBS, [opened(engine, plain_adapter(tiny, tmp_path))])
        expected, slots = generate(engine, jobs), engine.executor.slots
        release(engine)
        assert not slots.memory.factors.any()
        resume(engine)
        assert generate(engine, jobs) == expected and slots.fills == 2


def test_an_update_while_released_is_loaded_once_and_needs_no_launch_checkpoint(tmp_path):
    old, new = (tiny_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    with running(old) as engine:
        release(engine)
        shutil.copy(new / "model.safetensors", old)
        with pytest.raises(LaunchError, match="no longer holds the weights"):
            resume(engine)
        update(engine, new / "model.safetensors")
        assert not engine.weights.tensors_loaded
        resume(engine)
        assert generate(engine, JOBS) == replies_of(new, JOBS)


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_touched_file_passes_and_a_changed_one_is_never_served(tmp_path, is_updated):
    path = tiny_model(tmp_path) / "model.safetensors"
    with running(tmp_path) as engine:
        if is_updated:
            update(engine, path)
        os.utime(path, (1, 1))
        release(engine)
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        tensors["model.norm.weight"][0] += 1
        save_file(tensors, path)
        with pytest.raises(LaunchError, match=r"changed|no longer holds"):
            engine.check_memory(None, idle)
        with pytest.raises(LaunchError, match=r"changed|no longer holds"):  # as if it changed after the check
            engine.resume_memory(idle)
