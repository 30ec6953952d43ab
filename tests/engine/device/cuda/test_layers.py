"""The cuda kernels that treat each token alone, against the reference device."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.device.buffers import INT, Routing
from engine.device.cuda import Operation
from engine.device.cuda.kernels.linear import Tile, choose_tile, linear, sum_parts
from engine.device.cuda.launcher import Launcher
from engine.device.memory import lazy_zeros
from engine.weights.loader import upload
from tests.engine.device.support import batch_of, column_slice, count_of, finish, same_bits, scattered_rows
from tests.engine.device.test_layers import run_linear


@pytest.mark.parametrize(
    "outputs, inputs, live", [(1, 1, 1), (33, 31, 2), (70, 512, 13), (20, 2100, 3), (47, 301, 40), (300, 7, 130)]
)
@pytest.mark.parametrize("gated, extras", [(False, False), (False, True), (True, False)])
def test_linear_matches_the_reference(cuda, twin, outputs, inputs, live, gated, extras):
    weights = [torch.randn(outputs, inputs) / math.sqrt(inputs) for _ in range(1 + gated)]
    x = torch.randn(live + 2, inputs).to(cuda.dtype).float()  # so that rounding the inputs loses nothing
    bias, before = (torch.randn(outputs), torch.randn(live + 2, outputs)) if extras else (None, None)
    got, expected = (run_linear(device, x, weights, live, bias, before) for device in (cuda, twin))
    assert_close(got, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_a_linear_row_has_the_same_bits_in_any_batch_and_tile(cuda, gated):
    processors = cuda.device.runtime.processors
    weights, x = [torch.randn(50 * processors, 250) for _ in range(1 + gated)], torch.randn(140, 250)
    whole, tiles = run_linear(cuda, x, weights, len(x)), set()
    for live in (1, 5, 16, 17, 64, 140):
        chosen = torch.randperm(len(x))[:live]
        assert same_bits(run_linear(cuda, x[chosen], weights, live), whole[chosen])
        tiles.add(choose_tile(Launcher(cuda.device.runtime, None, live), live, cuda.pack(*weights)).rows)
    assert tiles == {16, 64, 128} and (whole != 7).all()


@pytest.mark.parametrize("inputs, parts", [(1024, 1), (2048, 2), (2300, 3)])
@pytest.mark.slow_except("^bfloat16")
def test_a_sum_has_the_same_bits_whether_one_program_takes_its_parts_or_several(cuda, inputs, parts):
    device, weight = cuda.device, cuda.pack(torch.randn(70, inputs))
    x, count, results = upload(device, torch.randn(21, inputs)), upload(device, count_of(20)), []
    assert sum_parts(weight)[0] == parts and choose_tile(Launcher(device.runtime, None, 1), 1, weight, 1, 2).split
    for tile in (Tile(128, 128, 64, 2), Tile(16, 64, 128, 2), Tile(16, 64, 64, 2, True), Tile(64, 64, 128, 2, True)):
        out = upload(device, torch.ones(21, 70))
        launches = device.launches([Operation(linear, (out, x, weight, count), {"add": True, "tile": tile})], 32)
        assert launches[-1].grid[2] == (parts if tile.split else 1)
        device.runtime.run(launches * 2)  # the second finds the counters cleared
        results.append(device.forward_stream.download_rows(out, range(21)))
        finish(device)
    assert all(same_bits(each, results[0]) for each in results) and (results[0] != 1).sum() == 20 * 70


def test_numbers_are_rounded_to_the_nearest_as_they_are_stored(cuda):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 2 - 2**-20, 1e-40, -3.4e38, math.inf]
    x = torch.cat([torch.tensor(ties), torch.randn(100)])[None]
    out, back = torch.zeros_like(x, dtype=cuda.dtype), torch.zeros_like(x)
    cuda.gather(out, x, None, count_of(1))
    cuda.gather(back, out, None, count_of(1))
    assert same_bits(out, x.to(cuda.dtype)) and same_bits(back, out.float())


def test_an_output_has_the_same_bits_in_any_shard_of_its_matrix(cuda):
    weight, x = torch.randn(200, 1130), torch.randn(5, 1130)
    shard = run_linear(cuda, x, [weight[67:133]], 5)
    assert same_bits(shard, run_linear(cuda, x, [weight], 5)[:, 67:133]) and (shard != 7).all()


def test_a_gate_saturates_without_nan(cuda):
    x = torch.tensor([[-1024.0], [-96.0], [0.0], [96.0], [1024.0]])
    assert_close(run_linear(cuda, x, [torch.ones(1, 1)] * 2, 5), torch.nn.functional.silu(x) * x, atol=1e-20, rtol=1e-6)


def test_no_live_rows_means_no_work(cuda):
    assert (run_linear(cuda, torch.randn(20, 5), [torch.randn(3, 5)], live=0) == 7).all()


def test_embed_returns_what_was_packed_last(cuda):
    table, rows = torch.randn(131, 61).T, scattered_rows(1, 61)
    rows.tokens[0] = torch.randperm(61)
    out, matrix = column_slice(torch.zeros(62, 131)), cuda.pack(torch.ones(61, 131))
    assert cuda.pack(table, into=matrix).data is matrix.data
    cuda.embed(out, matrix, batch_of(rows, [(0, position) for position in range(61)]))
    assert torch.equal(out[:-1], table[rows.tokens[0]].to(cuda.dtype).float()) and not out[-1].any()
    with pytest.raises(ValueError, match="cannot replace"):
        cuda.pack(table.T, into=matrix)


@pytest.mark.parametrize("width", [1, 15, 64, 2100])
def test_rms_norm_matches_the_reference_and_a_row_alone(any_cuda, reference, width):
    x, weight = column_slice(torch.randn(20, width) * torch.logspace(-4, 3, 20)[:, None]), torch.randn(width)
    got, expected, alone = (column_slice(torch.ones(20, width)) for _ in range(3))
    any_cuda.rms_norm(got, x, weight, 1e-5, count_of(17))
    any_cuda.rms_norm(alone, column_slice(x.roll(-11, 0)), weight, 1e-5, count_of(1))
    reference.rms_norm(expected, x, weight, 1e-5, count_of(17))
    finish(reference)
    assert_close(got, expected, atol=0, rtol=2e-6)
    assert same_bits(alone[0], got[11])


@pytest.mark.parametrize("width, count", [(21, 150), (1100, 5)])
def test_gather_scatter_and_spread_match_the_reference(any_cuda, reference, width, count):
    x, index = column_slice(torch.randn(count + 4, width)), torch.randint(count // 2, (count + 1,), dtype=INT)
    columns, results = torch.randperm(2 * width)[:width].int(), []
    for device in (any_cuda, reference):
        outs = [column_slice(torch.ones(count + 1, each)) for each in (width, width, width, 2 * width)]
        device.gather(outs[0], x, index, count_of(count))
        device.gather(outs[1], x, None, count_of(count))
        device.scatter(outs[2], x, index, count_of(count))  # indices repeat, and the last must win
        device.spread(outs[3], x, columns, count_of(count))
        finish(device)
        results.append(torch.cat(outs, dim=1))
    assert torch.equal(*results)


@pytest.mark.parametrize("page_size", [1, 5, 16])
def test_hidden_vectors_come_back_one_position_later(cuda, page_size):
    rows, x, out = scattered_rows(2, 9, page_size), torch.randn(18, 19), column_slice(torch.ones(18, 19))
    batch = batch_of(rows, [divmod(token, 9) for token in range(18)])
    slots = torch.full((rows.pages.numel(), page_size * 19 + 5), math.nan, dtype=cuda.dtype)[:, 2:-3]
    cuda.store_hidden(slots, column_slice(x), batch)
    cuda.load_previous_hidden(out, slots, batch)
    assert torch.equal(out, x.to(cuda.dtype).float().roll(1, dims=0) * (batch.positions[:18, None] > 0))


EXPERTS, PER_TOKEN, WIDTH, INNER = 5, 3, 37, 70


def run_mixture(device, x, logits, weights, normalise):
    live, new = len(x) - 1, lazy_zeros
    routing, outputs, total = (
        Routing(new, len(x), EXPERTS, PER_TOKEN),
        torch.zeros(len(x) * PER_TOKEN, WIDTH),
        x.clone(),
    )
    experts = {index: (device.pack(gate, up), device.pack(down.T)) for index, (gate, up, down) in enumerate(weights)}
    spare = torch.zeros(len(x), WIDTH), torch.zeros(len(x), INNER)
    device.route(routing, logits, normalise, count_of(live))
    device.run_experts(outputs, x, experts, routing, spare, count_of(live))
    device.combine(total, outputs, routing, count_of(live))
    finish(device)
    return routing, total


@pytest.mark.parametrize("normalise", [True, False])
def test_experts_match_the_reference_and_rows_alone(cuda, twin, normalise):
    x, logits = torch.randn(81, WIDTH).to(cuda.dtype).float(), torch.randn(81, EXPERTS) * 3
    weights = torch.randn(EXPERTS, 3, INNER, WIDTH) / 7
    logits[:, 4] += 9  # more tokens than one tile holds
    logits[1], logits[2, 0], logits[3] = 0.5, math.nan, math.nan  # ties, and a pooled row that no rank has filled
    (ours, got), (theirs, expected) = (run_mixture(each, x, logits, weights, normalise) for each in (cuda, twin))
    for name in ("tokens", "slots", "counts", "offsets", "choices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    finite = [0, 1, *range(4, 81)]
    assert_close(ours.weights[finite], theirs.weights[finite])
    assert_close(
        got[finite], expected[finite], atol=2e-5 + 4 * torch.finfo(cuda.dtype).eps, rtol=0
    )  # `inner` is rounded
    chosen = [77, 5, 80]
    assert same_bits(run_mixture(cuda, x[chosen], logits[chosen], weights, normalise)[1], got[chosen])
