"""Every family's tiny model on cuda, beside the reference. It needs neither transformers nor a tokenizer."""

import pytest

from benchmarks.random_model import write_random_model
from benchmarks.tiny_families import FAMILIES
from engine.request import SamplingParams
from tests.engine.device.cuda.target import ON_GPU, THOROUGH
from tests.engines import replies_of

PROMPT = [index * index % 251 for index in range(150 if ON_GPU else 26)]  # past the window


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES if THOROUGH else ["gpt-oss", "phi4 mini", "qwen3.5", "deepseek v3.2"])
def test_logprobs_are_the_references(name, tmp_path):
    folder, jobs = write_random_model(tmp_path, FAMILIES[name]), [(PROMPT, SamplingParams(1, score_from=1))]
    small = {"dtype": "float32", "max_running_requests": 1, "chunked_prefill_size": 32, "max_total_tokens": 512}
    ours, truth = (
        [each.logprob for each in replies_of(folder, jobs, device=device, **small)[0].scores]
        for device in ("cuda", "reference")
    )
    assert len(ours) == len(PROMPT) - 1 and ours == pytest.approx(truth, abs=1e-3)


@pytest.mark.slow
def test_a_window_reads_no_page_that_it_has_freed(tmp_path):
    folder = write_random_model(tmp_path, FAMILIES["mistral"] | {"num_hidden_layers": 1, "sliding_window": 6})
    jobs = [(PROMPT[:26], SamplingParams(3, score_from=1))]
    small = {"device": "cuda", "max_running_requests": 1, "chunked_prefill_size": 32, "max_total_tokens": 64}
    freed, kept = (replies_of(folder, jobs, **small, page_size=4, max_rolling_pages=pages) for pages in (4, 16))
    assert freed == kept and len(freed[0].tokens) == 3


@pytest.mark.slow
def test_routed_experts_are_the_references(tmp_path):
    folder = write_random_model(tmp_path, FAMILIES["mixtral"])
    jobs = [(PROMPT[:10], SamplingParams(2, temperature=0, experts_from=0))]
    small = {"dtype": "float32", "max_running_requests": 1, "chunked_prefill_size": 8, "max_total_tokens": 64}
    (ours,), (truth,) = (replies_of(folder, jobs, device=device, **small) for device in ("cuda", "reference"))
    assert ours.experts == truth.experts and len(ours.experts) == 11 * 2 * 3 and len(set(ours.experts)) == 6
