"""The suffix drafter's cuda kernels, against the reference device."""

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.engine.device.test_suffixes import check_against_the_reference
from tests.engines import generate, running


@pytest.mark.slow
@pytest.mark.parametrize("shape", [{}, {"length": 1100, "slots": 2}], ids=str)
def test_they_equal_the_reference(any_cuda, reference, shape):
    check_against_the_reference(any_cuda, reference, steps=4, **shape)


@pytest.mark.slow
def test_an_engine_drafts_a_reply_that_it_has_given(tmp_path):
    model = tiny_model(tmp_path, num_hidden_layers=1)
    job = [1, 2, 3], SamplingParams(max_new_tokens=4, temperature=0.1)
    with running(model, device="cuda", speculative_algorithm="NGRAM", speculative_num_steps=2) as engine:
        (first,), (again,) = generate(engine, [job]), generate(engine, [job])
    assert first == again and first.stats.accepted_tokens == 0 < again.stats.accepted_tokens
