"""Random adapters for one matrix, as a device's kernels take them."""

from dataclasses import replace

import torch
from torch.testing import assert_close

from engine.device.low_rank import LowRank, Segment, padded_factors
from tests.engine.device.support import column_slice, count_of, finish, same_bits

INPUTS, WIDTHS = 150, (70, 33)
RANKS = [(5, 16), (40, 0), (0, 0), (1, 17)]  # of each slot, in each segment


def low_rank(device, slots, draw=torch.randn, ranks=RANKS, inputs=INPUTS, widths=WIDTHS, most_rank=48):
    """`ranks` may go on through several experts. Also gives the matrix that each slot adds, for one."""
    rows, places, matrices = [], [], [torch.zeros(sum(widths), inputs)]
    for own in ranks:
        pieces, products = [torch.zeros(0, dtype=device.dtype)], []
        for index, rank in enumerate(own):
            outputs = widths[index % len(widths)]
            padded = padded_factors(rank, inputs, outputs)
            a, b = (torch.zeros(shape, dtype=device.dtype) for shape in (padded[:2], padded[::-2]))
            places += [sum(map(len, pieces)), padded[0]]
            if rank:
                a[:rank, :inputs], b[:outputs, :rank] = draw(rank, inputs) / 8, draw(outputs, rank) / 4
                pieces.append(device.lay_out_factors(a, b))
            products.append(b[:outputs].float() @ a[:, :inputs].float())
        rows.append(torch.cat(pieces))
        matrices.append(torch.cat(products[: len(widths)]))
    segments = tuple(Segment(0, sum(widths[:index]), width) for index, width in enumerate(widths))
    factors, table = torch.nn.utils.rnn.pad_sequence(rows, True, torch.nan), torch.tensor(places, dtype=torch.int32)
    of_rows = torch.tensor(slots, dtype=torch.float32)[:, None]
    return LowRank(of_rows, factors, table.view(len(ranks), -1), segments, inputs, most_rank), torch.stack(matrices)


def check_products(device, rows):
    """Against plain products, and each row's bits against those that it has alone, in another slot."""
    slots = [(row * 7 + 1) % 5 if row < 20 else 2 for row in range(rows)]
    x, before = torch.randn(rows + 1, INPUTS), torch.randn(rows + 1, sum(WIDTHS))
    before[:, ::3] = -0.0
    (delta, matrices), ids = low_rank(device, [*slots, 1]), torch.randint(INPUTS, (rows + 1,), dtype=torch.int32)
    turned = replace(delta, factors=delta.factors.flip(0), places=delta.places.flip(0), most_rank=64)
    for source, values in ((x, x), (ids, torch.eye(INPUTS)[ids])):
        device.add_low_rank(out := column_slice(before), source, delta, count_of(rows), 0.5)
        finish(device)
        expected = before[:rows] + 0.5 * torch.einsum("roi,ri->ro", matrices[slots], values[:rows])
        assert_close(out[:rows], expected, atol=0.01 * (expected - before[:rows]).abs().max(), rtol=0)
        untouched = [row for row, slot in enumerate([*slots, 0]) if slot in (0, 3)]
        assert same_bits(out[untouched], before[untouched])
        for row in (0, 3, 4, rows - 1):
            alone, own = before[row : row + 1].clone(), replace(turned, slots=5 - delta.slots[row : row + 1])
            device.add_low_rank(alone, source[row : row + 1], own, count_of(1), 0.5)
            finish(device)
            assert same_bits(alone[0], out[row])


def check_gated(device):
    """A delta comes before the activation, and rows without one keep the bits of a plain product."""
    slots, weights, x = [1, 0, 2, 4, 3, 0, 1], torch.randn(2, 45, INPUTS) / 12, torch.randn(7, INPUTS)
    (delta, matrices), matrix, bias = low_rank(device, slots, widths=(45, 45)), device.pack(*weights), torch.randn(90)
    device.linear(out := torch.zeros(7, 45), x, matrix, count_of(7), bias, delta=delta)
    device.linear(plain := torch.zeros(7, 45), x, matrix, count_of(7), bias)
    finish(device)
    gate, up = (torch.einsum("roi,ri->ro", matrices[slots] + weights.flatten(0, 1), x) + bias).chunk(2, dim=1)
    assert_close(out, torch.nn.functional.silu(gate) * up, atol=0.15, rtol=0.03)
    assert [same_bits(*pair) for pair in zip(out, plain, strict=True)] == [slot in (0, 3) for slot in slots]
