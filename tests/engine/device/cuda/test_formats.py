"""A quantized matrix on cuda gives the bits of a plain one that has its values."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.random_model import write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.activation import SILU
from engine.request import SamplingParams
from tests.engine.device.cuda.target import THOROUGH
from tests.engine.device.cuda.test_families import PROMPT
from tests.engine.device.support import same_bits
from tests.engine.device.test_formats import FORMATS, MIXTURES, coded, embedded
from tests.engine.device.test_layers import run_linear
from tests.engine.device.test_mixtures import check_experts
from tests.engines import replies_of


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("outputs, inputs, live, halves", [(33, 31, 2, 2), (20, 1100, 3, 1), (300, 130, 130, 1)])
@pytest.mark.slow_except("^bfloat16-33")
def test_linear_is_that_of_the_values(cuda, name, outputs, inputs, live, halves):
    weights, x = [coded(FORMATS[name], outputs, inputs, seed) for seed in range(halves)], torch.randn(live, inputs)
    order = slice(None) if weights[0].order is None else weights[0].order
    expected = run_linear(cuda, x[:, order], [each.values()[:, order] for each in weights], live)
    assert same_bits(run_linear(cuda, x, weights, live), expected) and expected.isfinite().all()


@pytest.mark.parametrize("name", FORMATS)
def test_embed_returns_the_values_that_were_packed_last(any_cuda, name):
    table = coded(FORMATS[name], 20, 131)
    assert_close(embedded(any_cuda, table), table.values().to(any_cuda.dtype).float(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("formats", MIXTURES if THOROUGH else MIXTURES[:1], ids=str)
def test_an_experts_two_matrices_each_have_a_format(any_cuda, any_twin, formats):
    check_experts(any_cuda, any_twin, SILU, True, 1e-2, 24, formats=formats)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "fp8", "int4"] if THOROUGH else ["int4"])
def test_a_rounded_model_has_the_references_logprobs(quantization, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.device.reference.layers.quantized_activations", lambda x: x)  # cuda does not round them
    folder, jobs = write_random_model(tmp_path, FAMILIES["gpt-oss"]), [(PROMPT[:9], SamplingParams(1, score_from=1))]
    small = {"dtype": "float32", "max_running_requests": 1, "chunked_prefill_size": 16, "max_total_tokens": 512}

    def logprobs(device, quantization):
        replies = replies_of(folder, jobs, device=device, quantization=quantization, **small)
        return torch.tensor([each.logprob for each in replies[0].scores])

    got, expected, plain = (
        logprobs("cuda", quantization),
        logprobs("reference", quantization),
        logprobs("reference", None),
    )
    assert (got - expected).abs().max() < 1e-4 and (got - plain).abs().max() > 1e-3
