"""The cuda sampler and bookkeeping, against the reference device."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import INT
from engine.device.cuda.kernels import sampling
from tests.engine.device.cuda.target import ON_GPU, THOROUGH
from tests.engine.device.support import count_of, finish, same_bits, scattered_rows
from tests.engine.device.test_bookkeeping import State
from tests.engine.device.test_details import asking_requests, run_details
from tests.engine.device.test_sampling import run_sample, set_params

SIZES = [(13, 12), (300, 20)] + [(13, 100), (300, 100), (4099, 60), (151936, 60 if ON_GPU else 4)] * THOROUGH


@pytest.mark.parametrize("vocab, count", SIZES)
@pytest.mark.slow_except("^13-")
def test_samples_and_masks_match_the_reference_in_any_batch(any_cuda, reference, monkeypatch, vocab, count):
    if vocab == 300:  # so that a small vocabulary takes the paths of a large one
        monkeypatch.setattr(sampling, "_MOST_LANES", 128)
    rows, logits = asking_requests(count, vocab)
    (got, records), (expected, theirs) = (
        run_details(each, logits, rows, range(count)) for each in (any_cuda, reference)
    )
    assert torch.equal(got.ids, expected.ids) and torch.equal(got.top_ids, expected.top_ids)
    assert [members for _, members, _ in records] == [members for _, members, _ in theirs]
    ours, expected = (
        torch.cat([samples.logprobs, *samples.top_logprobs, *(each[part] for each in details for part in (0, 2))])
        for samples, details in ((got, records), (expected, theirs))
    )
    assert_close(ours, expected, atol=2e-6, rtol=2e-7)
    chosen = torch.randperm(count)[:4].tolist()
    few, their_records = run_details(any_cuda, logits[chosen], rows, chosen)
    assert all(same_bits(values[:4], getattr(got, name)[chosen]) for name, values in vars(few).items())
    for row, (probes, members, logprobs) in zip(chosen, their_records, strict=True):
        assert (
            same_bits(probes, records[row][0]) and members == records[row][1] and same_bits(logprobs, records[row][2])
        )


def test_the_noise_is_the_references(any_cuda, reference):
    """With equal logits, the noise alone decides."""
    rows, logits, tokens = scattered_rows(1, 12), torch.zeros(12, 4000), [(0, at) for at in range(12)]
    set_params(rows, 0, noise_low=-7, noise_high=2**31 - 1)
    got, expected = (run_sample(each, logits, rows, tokens).ids for each in (any_cuda, reference))
    assert torch.equal(got, expected) and len(got.unique()) > 10


def test_broken_logits_give_token_zero_and_nan(any_cuda):
    rows, logits = scattered_rows(1, 8), torch.randn(5, 300)
    set_params(rows, 0, temperature=0.7, top_p=0.9, top_logprobs=2)
    logits[0, 299], logits[1, 17], logits[2], logits[3], logits[4, 123] = math.nan, math.inf, -math.inf, math.nan, 99
    samples = run_sample(any_cuda, logits, rows, [(0, at) for at in range(5)])
    assert (samples.ids[:5].tolist(), samples.logprobs[:5].isnan().tolist()) == (
        [0, 0, 0, 0, 123],
        [True] * 4 + [False],
    )


def test_grammar_masks_match_the_reference(any_cuda, reference):
    logits, allowed = torch.randn(5, 1077), torch.randint(-(2**31), 2**31, (3, 34)).int()
    got, expected = logits.clone(), logits.clone()
    for device, masked in ((any_cuda, got), (reference, expected)):
        device.restrict(masked, allowed, torch.tensor([3, 0, 4], dtype=INT), count_of(2))
        finish(device)
    assert torch.equal(got, expected) and not torch.equal(got, logits)


@pytest.mark.parametrize("options", [(False, None), (True, -0.9), (True, None)])
def test_bookkeeping_equals_the_reference(any_cuda, reference, options):
    missed = accepted = 0
    for seed in range(60 if THOROUGH else 5):
        got, expected = State(any_cuda, seed), State(reference, seed)
        assert list(got.step(*options)) == list(expected.step(*options)), seed
        for state in (got, expected):
            state.device.trim(state.spans)
        assert got.snapshot() == expected.snapshot()
        missed, accepted = missed + int(got.futures.missed), accepted + int((got.counts[:, 1] > 1).sum())
    assert missed and accepted
