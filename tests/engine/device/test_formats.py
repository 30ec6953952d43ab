"""Quantized matrices on the cpu device: near the reference, and with the same bits in every batch and on every tier."""

import math
import random
from dataclasses import replace

import pytest
import torch
import xxhash
from torch.testing import assert_close

from engine.activation import SILU
from engine.device.quantized import Quantized, floats
from engine.formats import Format
from engine.weights.rounding import rounded
from tests.engine.device.support import batch_of, finish, same_bits, scattered_rows
from tests.engine.device.test_layers import run_linear
from tests.engine.device.test_mixtures import check_experts

FORMATS = {
    "int4": Format("int4", 32),
    "int4 with everything": Format("int4", 128, wide=True, zeros=True, ordered=True),
    "int8": Format("int8", 64),
    "int8 with zeros": Format("int8", 128, wide=True, zeros=True),
    "fp4": Format("fp4", 16),
    "nvfp4": Format("fp4", 16, narrow=True),
    "fp8": Format("fp8", 128, wide=True),
}
MIXTURES = [(FORMATS["int4 with everything"], FORMATS["fp8"]), (None, FORMATS["fp4"]), (FORMATS["int8"], None)]
DIGESTS = {
    "int4": "ef110065f1006c05",
    "int4 with everything": "dfbe3eb938d25e3c",
    "int8": "e36650b92478a028",
    "int8 with zeros": "3fcd3c024a78f6ca",
    "fp4": "04b03e5c142dcbed",
    "nvfp4": "a09432b608fd2a7d",
    "fp8": "22c1361630d2435f",
}


@pytest.fixture(params=FORMATS)
def name(request):
    return request.param


def drawn(seed, *shape):
    """Bytes that are the same on every host."""
    return torch.frombuffer(bytearray(random.Random(seed).randbytes(math.prod(shape))), dtype=torch.uint8).view(shape)


def reals(seed, *shape):
    return drawn(seed, *shape, 4).view(torch.int32)[..., 0] / 2**31


def coded(format, outputs, inputs, seed=0):
    """With every code, scales of both signs, and a factor for each row. Weights are about 1 / sqrt(inputs)."""
    groups, order = -(-inputs // format.group), random.Random(inputs).sample(range(inputs), inputs)
    codes = drawn(seed, outputs, groups * format.group * format.bits // 8)
    codes = torch.where(codes % 128 == 127, 1, codes) if format.codes == "fp8" else codes
    scales = reals(seed + 1, outputs, groups) / {"int4": 4, "int8": 64, "fp4": 2, "fp8": 64}[format.codes]
    scales, unit = scales if format.wide else scales.bfloat16(), 1
    if format.narrow:
        scales, unit = (drawn(seed + 1, outputs, groups) % 127).view(torch.float8_e4m3fn), 256
    return Quantized(
        format,
        inputs,
        codes,
        scales,
        drawn(seed + 2, outputs, groups)[:, : groups * format.zeros] >> 8 - format.bits,
        (reals(seed + 3, outputs, 1) / 2 + 1) / math.isqrt(inputs) / unit,
        torch.tensor(order, dtype=torch.int32) if format.ordered else None,
    )


def embedded(device, table):
    rows, order = scattered_rows(1, len(table)), torch.randperm(len(table))
    rows.tokens[0] = order
    out, matrix = torch.zeros(table.shape), device.pack(table, into=device.pack(coded(table.format, *table.shape, 9)))
    device.embed(out, matrix, batch_of(rows, [(0, position) for position in range(len(table))]))
    finish(device)
    return out[order.argsort()]


@pytest.mark.parametrize("outputs, inputs, live", [(1, 1, 1), (33, 31, 2), (300, 256, 13), (47, 301, 200)])
def test_linear_matches_the_reference(cpu, reference, name, outputs, inputs, live):
    for gated in (False, True):
        weights = [coded(FORMATS[name], outputs, inputs, seed) for seed in range(1 + gated)]
        x, before = torch.randn(live + 2, inputs), torch.randn(live + 2, outputs)
        x = x.bfloat16().float() if name == "fp8" else x  # as that kernel rounds them
        bias = torch.randn(outputs * (1 + gated))
        got, expected = (run_linear(device, x, weights, live, bias, before) for device in (cpu, reference))
        assert_close(got, expected, atol=5e-4, rtol=1e-4)


def test_every_tier_gives_the_recorded_bits_in_any_batch(open_kind, tier, name):
    weights, x = [coded(FORMATS[name], 77, 203, seed) for seed in (0, 5)], reals(7, 210, 203) * reals(8, 203) * 9
    whole, device = run_linear(open_kind(tier, 1), x, weights, len(x)), open_kind(tier, 3)
    found = xxhash.xxh3_64_hexdigest(whole.contiguous().numpy().data)
    assert found == DIGESTS[name], f'"{name}": "{found}",'
    for live in (*range(1, 14), 25, 103):
        chosen = torch.randperm(len(x))[:live]
        assert same_bits(run_linear(device, x[chosen], weights, live), whole[chosen])
    assert same_bits(run_linear(device, x, [each[30:61] for each in weights], len(x)), whole[:, 30:61])


@pytest.mark.parametrize("live", [1, 4, 20])
def test_scales_of_one_byte_give_the_bits_of_the_same_in_two(open_kind, tier, live):
    narrow, device, x = coded(FORMATS["nvfp4"], 77, 203), open_kind(tier, 1), reals(7, live, 203)
    assert len(narrow.scales.view(torch.uint8).unique()) == 127
    widened = replace(narrow, format=FORMATS["fp4"], scales=narrow.scales.bfloat16())
    assert same_bits(run_linear(device, x, [narrow], live), run_linear(device, x, [widened], live))
    assert len(device.pack(widened).data) - len(device.pack(narrow).data) >= narrow.scales.numel()


@pytest.mark.parametrize("live", [2, 7])
def test_the_largest_sums_do_not_overflow(cpu, live):
    table = coded(FORMATS["int8 with zeros"], 2, 128)
    ends = torch.tensor([[255], [0]], dtype=torch.uint8)
    table = replace(table, codes=ends.repeat(1, 128), zeros=255 - ends)
    x = torch.ones(live, 128) * (torch.arange(live) % 2 * 2 - 1)[:, None]
    assert_close(run_linear(cpu, x, [table], live), x @ table.values().T)


@pytest.mark.parametrize("live", [4, 8])
def test_zeros_stay_zeros_and_a_number_that_is_not_finite_spoils_its_own_row_alone(cpu, name, live):
    x = torch.ones(live, 70)
    x[0], x[1, 40], x[2, 3] = 1e-42, math.nan, math.inf
    out = run_linear(cpu, x, [coded(FORMATS[name], 5, 70)], live)
    assert not out[0].any() and not out[1:3].isfinite().any() and out[3:].isfinite().all()


def test_embed_returns_the_exact_values_that_were_packed_last(open_kind, kind, name):
    table = coded(FORMATS[name], 300, 131)
    assert torch.equal(embedded(open_kind(kind), table), floats(table))


@pytest.mark.parametrize("formats", MIXTURES, ids=str)
def test_an_experts_two_matrices_each_have_a_format(cpu, reference, formats):
    check_experts(cpu, reference, SILU, True, 1e-2, formats=formats)


def test_a_matrix_keeps_its_format_for_life(cpu):
    with pytest.raises(ValueError, match="another format"):
        cpu.pack(coded(FORMATS["int8"], 4, 64), into=cpu.pack(coded(FORMATS["int4"], 4, 64)))


def test_rounding_takes_each_weight_to_a_near_code(name):
    format, weights = FORMATS[name], torch.randn(600, 301) * torch.logspace(-20, 20, 600)[:, None]
    weights[0], weights[1], weights[2] = 0, weights[1].abs(), -weights[2].abs()
    order = torch.randperm(301).int() if format.ordered else None
    errors = (rounded(weights, format, order).values() - weights).double().norm(dim=1)
    assert (
        errors <= {"int4": 0.15, "int8": 0.009, "fp4": 0.13, "fp8": 0.036}[format.codes] * weights.double().norm(dim=1)
    ).all()
