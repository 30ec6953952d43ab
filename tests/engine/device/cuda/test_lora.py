"""LoRA's kernels, and tiny engines with adapters."""

import pytest

from benchmarks.random_model import write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.device.cuda.kernels import low_rank
from engine.request import SamplingParams
from tests.adapters import opened, plain_adapter, with_adapters
from tests.engine.device.cuda.target import ON_GPU, THOROUGH
from tests.engine.device.low_rank_cases import check_gated, check_products
from tests.engines import generate, running

pytestmark = pytest.mark.slow

JOB = [index * index % 251 for index in range(150 if ON_GPU else 4)], SamplingParams(1, score_from=1)


@pytest.mark.parametrize("programs_share_tiles", [True, False])
def test_each_row_gets_its_own_adapters_product(any_cuda, programs_share_tiles, monkeypatch):
    monkeypatch.setattr(low_rank, "_FEW_ROWS", 1000 * programs_share_tiles)
    check_products(any_cuda, 300 if ON_GPU else 7 if programs_share_tiles else 22)


def test_a_delta_comes_before_the_activation(cuda):
    check_gated(cuda)


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek v3", *["nemotron 3", "gemma4 edge", "qwen3.5"] * THOROUGH])
def test_logprobs_are_the_references_and_the_same_alone(name, tmp_path):
    shallow = {"num_hidden_layers": 1} if name in ("gpt-oss", "deepseek v3") else {}
    model = write_random_model(tmp_path / "model", FAMILIES[name] | shallow)
    adapters = [plain_adapter(model, tmp_path / str(seed), seed, targets=[""]) for seed in range(2)]
    small = {"dtype": "float32", "max_running_requests": 3, "max_total_tokens": 512, "max_lora_rank": 16}
    logprobs = []
    for device in ("reference", "cuda"):
        with running(model, device=device, enable_lora=True, **small) as engine:
            jobs = with_adapters([JOB] * 3, [opened(engine, adapters[0]), "", opened(engine, adapters[1])])
            replies = generate(engine, jobs)
            logprobs.append([each.logprob for reply in replies for each in reply.scores])
            if THOROUGH or name == "gpt-oss":  # a latent's products add no other way for rows to meet
                assert [generate(engine, [job])[0] for job in jobs[1:]] == replies[1:]
    assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-3) and replies[0] != replies[1] != replies[2]
