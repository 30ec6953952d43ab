"""The matrices of `--quantization int4`, whose inputs are rounded to int8."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from engine.activation import SILU
from engine.formats import rounded_format
from tests.engine.device.support import same_bits
from tests.engine.device.test_formats import coded, embedded
from tests.engine.device.test_layers import run_linear
from tests.engine.device.test_mixtures import check_experts

FORMAT = rounded_format("int4", 32, is_sensitive=False)


@pytest.mark.parametrize("outputs, inputs, live", [(1, 1, 1), (33, 31, 2), (300, 256, 1), (47, 301, 200)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_matches_the_reference(cpu, reference, outputs, inputs, live, gated):
    weights = [coded(FORMAT, outputs, inputs, seed) for seed in range(1 + gated)]
    x, before = torch.randn(live + 2, inputs), torch.randn(live + 2, outputs)
    bias = torch.randn(outputs * (1 + gated))
    got, expected = (run_linear(device, x, weights, live, bias, before) for device in (cpu, reference))
    assert_close(got, expected, atol=1e-5, rtol=1e-5)


def test_every_tier_gives_the_same_bits_in_any_batch(open_kind, tier):
    weights, x = [coded(FORMAT, 77, 203, seed) for seed in (0, 5)], torch.randn(210, 203)
    whole, device = run_linear(open_kind("portable", 1), x, weights, len(x)), open_kind(tier, 3)
    for live in (*range(1, 14), 25, 210):
        chosen = torch.randperm(len(x))[:live]
        assert same_bits(run_linear(device, x[chosen], weights, live), whole[chosen])


def test_the_largest_sums_do_not_overflow(cpu):
    ends = torch.tensor([[255], [0]], dtype=torch.uint8)
    table = replace(coded(FORMAT, 2, 32), codes=ends.repeat(1, 16), zeros=(255 - ends) % 16)
    x = torch.tensor([[127.0, 0], [0, -127]]).repeat(1, 16)
    assert_close(run_linear(cpu, x, [table], 2), x @ table.values().T)


def test_zeros_stay_zeros_and_a_number_that_is_not_finite_spoils_its_own_row_alone(cpu):
    x = torch.ones(4, 70)
    x[0], x[1, 40], x[2, 3] = 1e-42, math.nan, math.inf
    out = run_linear(cpu, x, [coded(FORMAT, 5, 70)], 4)
    assert not out[0].any() and not out[1:3].isfinite().any() and out[3:].isfinite().all()


def test_embed_returns_the_exact_values(cpu):
    table = coded(FORMAT, 300, 131)
    assert torch.equal(embedded(cpu, table), table.values())


def test_experts_match_the_reference(cpu, reference):
    check_experts(cpu, reference, SILU, True, 1e-2, formats=(FORMAT, FORMAT))
