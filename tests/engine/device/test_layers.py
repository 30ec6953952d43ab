"""The kernels that treat each token alone, against the reference device."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import INT
from tests.engine.device.support import batch_of, column_slice, count_of, finish, same_bits, scattered_rows


def run_linear(device, x, weights, live, bias=None, before=None, **options):
    outputs = len(weights[0])
    out = column_slice(torch.full((len(x), outputs), 7.0) if before is None else before)
    device.linear(out, column_slice(x), device.pack(*weights), count_of(live), bias, add=before is not None, **options)
    finish(device)
    assert out._base[:, :3].isnan().all() and out._base[:, -4:].isnan().all()
    return out


@pytest.mark.parametrize("outputs, inputs, live", [(1, 1, 1), (33, 31, 2), (64, 64, 13), (1100, 7, 5), (47, 301, 200)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("extras", [False, True])
def test_linear_matches_the_reference(cpu, reference, outputs, inputs, live, gated, extras):
    weights = [torch.randn(outputs, inputs) / math.sqrt(inputs) for _ in range(1 + gated)]
    x = torch.randn(live + 2, inputs).bfloat16().float()  # so that rounding them loses nothing
    bias, before = (torch.randn(outputs * (1 + gated)), torch.randn(live + 2, outputs)) if extras else (None, None)
    got, expected = (run_linear(device, x, weights, live, bias, before) for device in (cpu, reference))
    assert_close(got, expected, atol=1e-5, rtol=1e-5)


def test_linear_rounds_its_inputs_to_the_nearest_bf16(cpu):
    x = torch.randn(3, 40)
    assert torch.equal(run_linear(cpu, x, [torch.eye(40)], 3), x.bfloat16().float())


def test_a_gate_saturates_without_nan(cpu):
    x = torch.tensor([[-1024.0], [-96.0], [0.0], [96.0], [1024.0]])
    expected = torch.nn.functional.silu(x) * x
    assert_close(run_linear(cpu, x, [torch.ones(1, 1)] * 2, 5), expected, atol=1e-20, rtol=1e-6)


@pytest.mark.parametrize("gated", [False, True])
def test_a_linear_row_has_the_same_bits_in_any_batch(open_kind, kind, gated):
    weights, x = [torch.randn(77, 203) for _ in range(1 + gated)], torch.randn(230, 203)
    whole = run_linear(open_kind(kind, threads=1), x, weights, len(x))
    for threads in (2, 3, 5):
        device = open_kind(kind, threads)
        for live in (*range(1, 15), 25, 197):
            chosen = torch.randperm(len(x))[:live]
            assert same_bits(run_linear(device, x[chosen], weights, live), whole[chosen])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embed_returns_what_was_packed(cpu, dtype):
    table = torch.randn(131, 1061).to(dtype).T  # not contiguous, and longer than one piece of packing
    rows = scattered_rows(1, len(table))
    rows.tokens[0] = torch.randperm(len(table))
    out = column_slice(torch.zeros(len(table) + 1, 131))
    cpu.embed(out, cpu.pack(table), batch_of(rows, [(0, position) for position in range(len(table))]))
    finish(cpu)
    assert torch.equal(out[:-1], table[rows.tokens[0]].bfloat16().float())
    assert not out[-1].any()


@pytest.mark.parametrize("width", [1, 15, 64, 577])
def test_rms_norm_matches_the_reference(cpu, reference, width):
    x, weight = column_slice(torch.randn(70, width) * torch.logspace(-4, 3, 70)[:, None]), torch.randn(width)
    got, expected, alone = (column_slice(torch.ones(70, width)) for _ in range(3))
    cpu.rms_norm(got, x, weight, 1e-5, count_of(67))
    cpu.rms_norm(alone, x[41:], weight, 1e-5, count_of(1))
    reference.rms_norm(expected, x, weight, 1e-5, count_of(67))
    finish(cpu), finish(reference)
    assert_close(got, expected, atol=0, rtol=2e-6)
    assert same_bits(alone[0], got[41])


def test_gather_and_spread_match_the_reference(cpu, reference):
    x, index, columns = column_slice(torch.randn(9, 21)), torch.tensor([8, 0, 8, 3, 1], dtype=INT), torch.randperm(50)
    results = []
    for device in (cpu, reference):
        picked, copied, spread = (column_slice(torch.ones(6, width)) for width in (21, 21, 50))
        device.gather(picked, x, index, count_of(4))
        device.gather(copied, x, None, count_of(5))
        device.spread(spread, x, columns[:21].int(), count_of(3))
        finish(device)
        results.append(torch.cat([picked, copied, spread], dim=1))
    assert torch.equal(*results)


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_hidden_vectors_come_back_one_position_later(open_kind, kind, page_size):
    device, rows = open_kind(kind), scattered_rows(2, 20, page_size)
    batch = batch_of(rows, [(row, position) for row in range(2) for position in range(20)])
    slots = torch.full((rows.pages.numel(), page_size * 19 + 5), math.nan, dtype=torch.bfloat16)[:, 2:-3]
    x, out = column_slice(torch.randn(40, 19)), column_slice(torch.ones(40, 19))
    device.store_hidden(slots, x, batch)
    device.load_previous_hidden(out, slots, batch)
    finish(device)
    expected = x.bfloat16().float().roll(1, dims=0)
    expected[[0, 20]] = 0
    assert torch.equal(out, expected)


def test_no_live_rows_means_no_work(cpu):
    assert (run_linear(cpu, torch.randn(2, 5), [torch.randn(3, 5)], live=0) == 7).all()


def test_an_index_out_of_range_is_an_error_and_not_a_stray_read(cpu):
    rows = scattered_rows(1, 600)
    rows.tokens[0, -1] = 10
    cpu.embed(torch.zeros(600, 64), cpu.pack(torch.ones(10, 64)), batch_of(rows, [(0, at) for at in range(600)]))
    with pytest.raises(RuntimeError, match="embed: a token id is out of range"):
        finish(cpu)


@pytest.mark.parametrize("x", [torch.zeros(2, 6), torch.zeros(2, 5).double(), torch.zeros(5, 2).T, torch.zeros(5)])
def test_a_tensor_of_the_wrong_layout_is_refused_at_launch(cpu, x):
    with pytest.raises(ValueError, match="expected rows of 5"):
        cpu.linear(torch.zeros(2, 3), x, cpu.pack(torch.ones(3, 5)), count_of(1))
