"""Checkpoints as the formats' own tools save them: `make test-formats`. The name keeps it out of `make test-all`."""

import pytest

from engine.families.config import load_config
from engine.weights.files import model_folder
from tests.engines import replies_of
from tests.fleet import Fleet
from tests.quantizers import tools
from tests.quantizers.compare import JOBS, assert_near_transformers, assert_same_replies, assert_same_values
from tests.served import ALL_REMOTE, assert_same_bits, served
from tests.smoke import MODEL

pytestmark = pytest.mark.timeout(2 * tools.DEADLINE_SECONDS)
each_case = pytest.mark.parametrize(
    "tool, name", [(tool, name) for tool in tools.PACKAGES for name in tools.cases(tool)]
)


@each_case
def test_each_weight_has_the_value_that_its_tool_reads(tool, name):
    assert_same_values(*tools.written(tool, name))


@each_case
def test_it_is_as_near_to_float32_as_transformers_in_bfloat16_is(tool, name):
    assert_near_transformers(*tools.written(tool, name))


@each_case
def test_batches_chunks_threads_and_drafts_change_nothing(tool, name):
    assert_same_replies(tools.written(tool, name)[0])


@pytest.mark.parametrize(
    "tool, name",
    [
        ("llm_compressor", "nvfp4"),
        ("model_opt", "nvfp4 gpt-oss"),
        ("auto_awq", "awq fused"),
        ("gptq_model", "gptq act-order"),
    ],
)
def test_ranks_and_disaggregation_change_nothing(tool, name):
    folder, _ = tools.written(tool, name)
    with Fleet(folder, *ALL_REMOTE, "--threads", 1, "--tp-size", 2) as fleet:
        assert_same_bits(served(fleet, JOBS), replies_of(folder, JOBS))
        assert fleet.metric("baton_kv_transfer_bytes_total") > 0


def test_a_real_model_that_a_tool_has_rounded_answers_a_chat(tmp_path):
    code = "import sys; from tests.quantizers.llm_compressor import model_free; model_free(*sys.argv[1:])"
    tools.run("llm_compressor", "-c", code, model_folder(MODEL), tmp_path, "NVFP4A16")
    assert load_config(tmp_path).quantization.kinds[0].codes == "fp4"
    with Fleet(tmp_path, "--prefill-workers", 0) as fleet:
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        reply = fleet.post("/v1/chat/completions", body | {"max_tokens": 20}).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
