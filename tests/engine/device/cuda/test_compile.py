"""The kernels compile for real GPUs. That takes another process, since triton either interprets or compiles."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import tiny_model
from tests.engine.device.cuda.target import THOROUGH
from tests.heads import drafter_settings

ROOT = Path(__file__).parents[4]
MULTIPLY = {"_linear", "_experts", "_attend", "_attend_latent", "_linear_by_head", "_rank_positions", "_expand"}
INSTRUCTIONS = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


def launched_kernels():
    source = "".join(path.read_text() for path in (ROOT / "engine/device/cuda/kernels").glob("*.py"))
    return set(re.findall(r"(?:on\.launch\(|_each_span\(on, )(\w+),", source)) - {"kernel"}


def compiled(capability, *settings):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.device.cuda.compile_kernels", str(capability), *settings]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["name"] for each in kernels if not each["fits"]] == []
    return kernels


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", INSTRUCTIONS)
@pytest.mark.slow
def test_every_kernel_compiles_without_spills_and_all_tiles_use_one_tensor_core_instruction(capability):
    kernels = compiled(capability)
    assert {each["name"] for each in kernels} == launched_kernels()
    # An adapter's A has too few rows for the later instructions, and an embedding's is only looked up.
    shrinks = {(each["has_dot"], *each["tensor_cores"]) for each in kernels if each["name"] == "_shrink"}
    assert shrinks == {(True, "mma.sync"), (False,)}
    others = [each for each in kernels if each["name"] != "_shrink"]
    assert all(each["tensor_cores"] == [INSTRUCTIONS[capability]] * (each["name"] in MULTIPLY) for each in others)
    assert [each for each in kernels if each["stack"]] == []


@pytest.mark.slow
def test_the_widest_heads_fit_the_smallest_shared_memory():
    assert "_attend" in {each["name"] for each in compiled(89, "wide")}


@pytest.mark.slow
def test_latent_attention_fits_the_smallest_shared_memory_in_float32():
    assert "_attend_latent" in {each["name"] for each in compiled(89, "latent", "float32")}


@pytest.mark.slow
def test_the_recurrence_sums_in_one_order_on_any_number_of_ranks():
    kernels = compiled(90, "ranks")
    for name in ("_convolve", "_scan", "_group_norm"):
        alone, divided = (each["sums"] for each in kernels if each["name"] == name)
        assert alone == divided != []


@pytest.mark.skipif(not THOROUGH, reason="it compiles for minutes")
@pytest.mark.timeout(1600)
@pytest.mark.parametrize("capability", INSTRUCTIONS)
def test_quantized_products_compile_without_spills_to_the_same_instruction(capability):
    kernels = compiled(capability, "quantized")
    assert {each["name"] for each in kernels} == {"_embed", "_linear", "_experts"}
    assert all(each["tensor_cores"] == [INSTRUCTIONS[capability]] * (each["name"] in MULTIPLY) for each in kernels)
    assert [each for each in kernels if each["stack"]] == []


@pytest.mark.skipif(not THOROUGH, reason="it compiles for minutes")
@pytest.mark.timeout(1600)
@pytest.mark.parametrize(
    "capability, dtype, drafter", [(89, "bfloat16", "EAGLE3"), (90, "float16", "multi-layer"), (89, "float32", "NGRAM")]
)
def test_an_engine_compiles_all_that_it_will_launch_before_its_first_step(capability, dtype, drafter, tmp_path):
    model = tiny_model(tmp_path / "model", "Qwen3Moe", num_experts=8, num_experts_per_tok=2, num_hidden_layers=7)
    (folder := tmp_path / "head").mkdir()
    settings = {"model_path": str(model), "dtype": dtype, **drafter_settings(drafter, folder)}
    assert {each["name"] for each in compiled(capability, json.dumps(settings))} >= {
        "_linear",
        "_experts",
        "_attend",
        "_restrict",
    }


def test_threads_may_parse_kernels_while_finalizers_run():
    check = """
import gc, time
from concurrent.futures import ThreadPoolExecutor
from engine.device.cuda.kernels.linear import product

gc.callbacks.append(lambda *_: time.sleep(1e-4))
gc.set_threshold(50)
parse = lambda depth: parse(depth - 1) if depth else product.parse()
list(ThreadPoolExecutor(4).map(parse, range(24)))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", check], env=environment, check=True, timeout=120)
