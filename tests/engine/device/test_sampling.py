"""The sampler: against the reference device, and against the distribution that it claims to draw from."""

import math
import random

import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close

from engine.device.buffers import IntParam, RealParam, Samples
from engine.device.memory import lazy_zeros
from tests.engine.device.support import batch_of, column_slice, finish, same_bits, scattered_rows

DEFAULTS = {"temperature": 1, "top_p": 1, "repetition_penalty": 1}


def set_params(rows, row, **params):
    for name, value in (DEFAULTS | params).items():
        if name.upper() in IntParam.__members__:
            rows.ints[row, IntParam[name.upper()]] = value
        else:
            rows.reals[row, RealParam[name.upper()]] = value


def run_sample(device, logits, rows, tokens):
    samples, untouched = Samples(lazy_zeros, len(tokens) + 1), logits.clone()
    device.sample(samples, logits, batch_of(rows, tokens))
    finish(device)
    assert same_bits(logits, untouched)
    return samples


def mixed_requests(count, vocab):
    """Rows with every kind of parameter, and logits from flat to peaked, some with many ties."""
    rows, choices = scattered_rows(count, 40), random.Random(vocab)
    rows.tokens[:] = torch.randint(min(vocab, 25), rows.tokens.shape)
    options = {
        "temperature": [0, 1e-30, 0.3, 0.7, 1, 1, 2.5],
        "top_k": [0, 0, 0, 1, 5, 50, 1000, 2**31 - 1],
        "top_p": [1, 1, 1e-9, 0.53, 0.91, 0.993],
        "min_p": [0, 0, 0, 0.002, 0.3, 1],
        "repetition_penalty": [1, 1, 0.5, 1.3],
        "frequency_penalty": [0, 0, 0.4, -0.4],
        "presence_penalty": [0, 0, 1.5],
        "top_logprobs": [0, 1, 5, 128],
        "prompt_length": [1, 10, 10, 10, 35],
        "min_length": [0, 31, 32],
        "bias_count": [0, 0, min(vocab, 3)],
        "stop_count": [0, min(vocab - 1, 2)],
    }
    for row in range(count):
        noise = {half: choices.randrange(-(2**31), 2**31) for half in ("noise_low", "noise_high")}
        set_params(rows, row, **noise, **{name: choices.choice(values) for name, values in options.items()})
        rows.ints[row, IntParam.REPETITION_START] = rows.ints[row, IntParam.PROMPT_LENGTH] * (row % 2)
        few = torch.randperm(min(vocab, 25))[:3]
        rows.bias_ids[row, : len(few)], rows.stop_ids[row, : len(few)] = few, few.flip(0)
    rows.bias_values[:] = torch.randn(rows.bias_values.shape) * 4
    logits = torch.randn(count, vocab) * torch.logspace(-1, 0.8, count)[:, None]
    logits[:, :25] += 2
    logits[::3] = logits[::3].round()
    logits[::5, 3::2] = -math.inf
    return rows, column_slice(logits)


@pytest.mark.parametrize("vocab, count", [(1, 20), (13, 200), (257, 300), (4099, 200), (49152, 30)])
def test_sampling_matches_the_reference(cpu, reference, vocab, count):
    rows, logits = mixed_requests(count, vocab)
    got, expected = (run_sample(each, logits, rows, [(row, 30) for row in range(count)]) for each in (cpu, reference))
    assert torch.equal(got.ids, expected.ids)
    assert torch.equal(got.top_ids, expected.top_ids)
    assert_close(got.logprobs, expected.logprobs, atol=2e-6, rtol=2e-7)
    assert_close(got.top_logprobs, expected.top_logprobs, atol=2e-6, rtol=2e-7)


def test_a_sample_has_the_same_bits_in_any_batch_and_on_any_tier(open_kind, tier):
    rows, logits = mixed_requests(60, 1031)
    whole = run_sample(open_kind("portable", threads=1), logits, rows, [(row, 30) for row in range(60)])
    for threads, live in [(2, 1), (3, 17), (5, 60)]:
        chosen = torch.randperm(60)[:live]
        part = run_sample(open_kind(tier, threads), logits[chosen], rows, [(row, 30) for row in chosen.tolist()])
        for name, values in vars(part).items():
            assert same_bits(values[:live], getattr(whole, name)[chosen])


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_broken_logits_give_token_zero_and_nan(open_kind, kind, temperature):
    rows, logits = scattered_rows(1, 8), torch.randn(5, 300)
    set_params(rows, 0, temperature=temperature, top_p=0.9, top_logprobs=2)
    logits[0, 299], logits[1, 17], logits[2], logits[3], logits[4, 123] = math.nan, math.inf, -math.inf, math.nan, 99
    samples = run_sample(open_kind(kind), logits, rows, [(0, at) for at in range(5)])
    assert samples.ids[:5].tolist() == [0, 0, 0, 0, 123]
    assert samples.logprobs[:5].isnan().tolist() == [True, True, True, True, False]


PROBABILITIES = torch.tensor([0.05, 0.3, 0.01, 0.2, 0.03, 0.15, 0.02, 0.1, 0.06, 0.08])


@pytest.mark.parametrize(
    "params, support",
    [
        ({}, range(10)),
        ({"temperature": 2.0}, range(10)),
        ({"temperature": 0.7, "top_k": 4}, [1, 3, 5, 7]),
        ({"top_p": 0.8}, [1, 3, 5, 7, 9]),
        ({"min_p": 0.18}, [1, 3, 5, 7, 8, 9]),
        ({"top_k": 5, "top_p": 0.7, "min_p": 0.1}, [1, 3, 5]),
    ],
    ids=str,
)
@pytest.mark.slow_except("top_p.*min_p")
def test_draws_follow_the_stated_distribution(open_kind, kind, params, support):
    seeds, positions = 40, 50 if kind == "reference" else 1000
    rows, support = scattered_rows(seeds, positions), list(support)
    for seed in range(seeds):
        set_params(rows, seed, noise_low=seed, noise_high=seed * 7919, **params)
    tokens = [(seed, at) for seed in range(seeds) for at in range(positions)]
    samples = run_sample(open_kind(kind), PROBABILITIES.log().repeat(len(tokens), 1), rows, tokens)
    counts = samples.ids[:-1].bincount(minlength=10)[support]
    assert counts.sum() == len(tokens)
    weights = PROBABILITIES[support].double() ** (1 / params.get("temperature", 1))
    assert chisquare(counts, weights / weights.sum() * len(tokens)).pvalue > 1e-3
