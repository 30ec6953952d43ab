"""Matrices packed in int8, against the reference device."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.device.reference.quantization import quantized_activations, quantized_weights
from engine.formats import rounded_format
from engine.weights.rounding import rounded
from tests.engine.device.support import batch_of, finish, same_bits, scattered_rows
from tests.engine.device.test_layers import run_linear


@pytest.fixture
def cpu(open_kind, tier):
    return open_kind(tier, quantized=True)


@pytest.mark.parametrize("rounded", [quantized_weights, quantized_activations])
def test_a_number_moves_by_half_a_step_of_its_own_group_at_most(rounded):
    values = torch.randn(50, 3, 32) * torch.tensor([1e-6, 1, 1e6])[:, None]
    errors = (rounded(values.flatten(1)).view_as(values) - values).abs().amax(-1)
    pairs = values.unflatten(-1, (16, 2)).sum(-1) * (rounded is quantized_activations)
    steps = torch.cat([values, pairs], -1).abs().amax(-1) / 127
    assert (errors <= 0.505 * steps).all() and (errors > 0.3 * steps).all()


@pytest.mark.parametrize("outputs, inputs, live", [(1, 1, 1), (33, 31, 2), (64, 64, 13), (1100, 7, 5), (47, 301, 200)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_matches_the_reference(cpu, open_kind, outputs, inputs, live, gated):
    weights = [torch.randn(outputs, inputs) / math.sqrt(inputs) for _ in range(1 + gated)]
    x, before = torch.randn(live + 2, inputs), torch.randn(live + 2, outputs)
    bias = torch.randn(outputs * (1 + gated))
    devices = cpu, open_kind("reference", quantized=True)
    assert_close(*(run_linear(device, x, weights, live, bias, before) for device in devices), atol=1e-5, rtol=1e-5)


def test_the_largest_sums_neither_saturate_nor_round(cpu):
    signs = torch.stack([torch.ones(64), -torch.ones(64), torch.randn(64).sign()]) * 127
    x = torch.tensor([[63.5, 63.5], [-63.5, -63.5], [127, -127], [127, 0], [0, -127]]).repeat(1, 32)
    assert torch.equal(run_linear(cpu, x, [signs], 5), x.round() @ signs.T)


def test_zeros_stay_zeros_and_a_nan_spoils_its_own_row_alone(cpu):
    x, weight = torch.tensor([2.0, 0]).repeat(4, 35), torch.ones(3, 70)
    x[0], x[1], x[2, 40], weight[0] = 0, 1e-42, math.nan, 0
    out = run_linear(cpu, x, [weight], 4)
    assert not out[:2].any() and out[2].isnan().all()
    assert out[3].tolist() == pytest.approx([0, 70, 70], rel=0.005)


@pytest.mark.parametrize("gated", [False, True])
def test_a_row_has_the_same_bits_in_any_batch(open_kind, kind, gated):
    weights, x = [torch.randn(77, 203) for _ in range(1 + gated)], torch.randn(110, 203)
    whole = run_linear(open_kind(kind, 1, quantized=True), x, weights, len(x))
    device = open_kind(kind, 3, quantized=True)
    for live in (*range(1, 9), 25, 103):
        chosen = torch.randperm(len(x))[:live]
        assert same_bits(run_linear(device, x[chosen], weights, live), whole[chosen])


@pytest.mark.parametrize("gated", [False, True])
def test_every_tier_gives_the_same_bits(open_kind, tier, gated):
    weights, x = [torch.randn(77, 203) for _ in range(1 + gated)], torch.randn(20, 203)
    assert same_bits(*(run_linear(open_kind(each, quantized=True), x, weights, 20) for each in ("portable", tier)))


def test_embed_returns_the_rounded_table_that_was_packed_last(cpu):
    table, rows = torch.randn(1061, 131).bfloat16(), scattered_rows(1, 1061)
    rows.tokens[0] = torch.randperm(len(table))
    out, matrix = torch.zeros(table.shape), cpu.pack(table, into=cpu.pack(torch.ones(table.shape)))
    cpu.embed(out, matrix, batch_of(rows, [(0, position) for position in range(len(table))]))
    finish(cpu)
    assert torch.equal(out, quantized_weights(table.float())[rows.tokens[0]])


def test_rounding_on_the_host_gives_the_same_weights_as_packing():
    weights = torch.randn(50, 131).bfloat16() * torch.logspace(-38, 30, 50).bfloat16()[:, None]
    assert torch.equal(
        rounded(weights, rounded_format("int8", 131, False)).values(), quantized_weights(weights.float())
    )
