"""The recurrent layers' kernels: near the reference, and the same bits however a sequence is cut into spans.

Each `check_` takes any device.
"""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from engine.device.buffers import INT, Batch, Convolution, Recurrence, Rows, Span, Spans, State
from engine.device.memory import lazy_zeros
from tests.engine.device.support import column_slice, count_of, finish, same_bits

# Whether it is the delta rule; heads, key heads, key_dim, value_dim and taps.
SHAPES = [(True, 4, 2, 12, 6, 4), (False, 2, 1, 40, 5, 3)]
REAL_SHAPES = [(True, 32, 16, 128, 128, 4), (False, 48, 1, 128, 64, 4), (False, 16, 8, 128, 80, 4)]
NORMS = [(10, 10, True), (128, 128, True), (24, 72, False), (1536, 1536, False)]  # a group, the weights, and a gate
ROWS, DRAFTS = 3, 3


class Layer:
    """Random weights and one sequence of inputs, which every row takes. Unwritten memory is NaN."""

    def __init__(self, shape, length, page_size):
        delta_rule, heads, key_heads, key_dim, value_dim, taps = shape
        self.length, self.page_size = length, page_size

        def pool(width):
            return torch.full((ROWS + length // page_size, width + 32), math.nan)[:, 16:-16]

        def convolution(channels):
            bias = None if delta_rule else torch.randn(channels) / 4
            return Convolution(torch.randn(channels, taps) / 2, bias, pool(channels * (taps - 1)))

        self.layer = Recurrence(
            *shape[1:5],
            delta_rule,
            state=pool(heads * key_dim * value_dim),
            keys=convolution(2 * key_heads * key_dim),
            values=convolution(heads * value_dim),
            log_rates=torch.randn(heads) - 2,
            step_bias=torch.randn(heads) - 1,
            step_range=(0, math.inf) if delta_rule else (0.1, 0.9),
            skip=None if delta_rule else torch.randn(heads),
            positions=torch.full((ROWS, 1), -99, dtype=INT),
            drafts=None,
        )
        self.x = torch.randn(length, self.layer.channels + (1 + delta_rule) * heads)
        self.x[:, self.layer.channels :] *= 3
        self.pools = self.layer.state, self.layer.keys.window, self.layer.values.window

    def start(self, device, snapshots=(), drafts=False):
        """`snapshots` are the pages that row 0 takes one after."""
        self.device, self.rows = device, Rows(lazy_zeros, ROWS, self.length, self.page_size)
        self.rows.states[:, State.SLOT], self.rows.rolling[:] = torch.arange(ROWS).flip(0), -1
        for page in snapshots:
            self.rows.rolling[0, page] = ROWS + page
        for pool in self.pools:
            pool.fill_(math.nan)
        saved = torch.full((ROWS, DRAFTS * self.x.shape[1]), math.nan) if drafts else None
        self.layer = replace(self.layer, drafts=saved)
        return self

    def step(self, *spans, place=column_slice):
        """Each is a row, its first position and its end, and with drafts how many are right. Gives their outputs."""
        table, inputs = Spans(lazy_zeros, ROWS + 1), []
        for index, (row, begin, end, *right) in enumerate(spans):
            columns = [Span.ROW, Span.BEGIN, Span.END, Span.FUTURE, Span.OFFSET]
            table.table[index, columns] = torch.tensor([row, begin, end, len(right), sum(map(len, inputs))], dtype=INT)
            inputs.append(self.x[begin:end].clone())
            inputs[-1][1 + right[0] if right else end :] = math.nan
        x = torch.cat([*inputs, self.x[:1]])
        batch, out = Batch(lazy_zeros, self.rows, table, len(x), 1), torch.zeros(len(x), len(self.layer.values.weights))
        table.count[0], batch.token_count[0] = len(spans), len(x) - 1
        self.device.recur(out := column_slice(out), place(x), self.layer, batch)
        finish(self.device)
        assert not out[-1].any() and all(each._base[:, -4:].isnan().all() for each in (out, *self.pools))
        return out[:-1].split([len(each) for each in inputs])

    def whole(self, device, snapshots=()):
        return self.start(device, snapshots).step((0, 0, self.length))[0]

    def pages(self):
        return torch.cat(self.pools, dim=1)


def check_reference(device, reference, shape, length=13):
    layer = Layer(shape, length, 4)
    got, expected = layer.whole(device), layer.whole(reference)
    assert_close(got, expected, atol=2e-5 * expected.abs().mean(), rtol=2e-5)


def check_chunks_and_snapshots(device, shape, length=13, page_size=4):
    layer, last = Layer(shape, length, page_size), length // page_size - 1
    expected, pages = layer.whole(device, [0, last]), layer.pages()
    assert pages[[ROWS - 1, ROWS, ROWS + last]].isfinite().all() and pages[[0, 1, ROWS + 1]].isnan().all()
    layer.start(device, [0, last])
    edges = [0, 1, 2, page_size + 1, length - 2, length]
    assert same_bits(torch.cat([layer.step((2, 0, 0), (0, *each))[1] for each in pairwise(edges)]), expected)
    assert same_bits(layer.pages(), pages)
    starts = {1: page_size, 2: (last + 1) * page_size}
    for row, start in starts.items():
        layer.rows.states[row, State.START] = start
        layer.rows.rolling[row, start // page_size - 1] = ROWS + start // page_size - 1
    resumed = layer.step((2, starts[2], length), (0, 0, 2), (1, page_size, page_size + 1))
    assert same_bits(torch.cat(resumed), torch.cat([expected[starts[2] :], expected[:2], expected[[page_size]]]))
    assert same_bits(layer.step((1, page_size + 1, page_size + 3))[0], expected[page_size + 1 : page_size + 3])
    assert same_bits(layer.pages()[ROWS:], pages[ROWS:])


def check_drafts(device, shape, page_size=4):
    """Wrong drafts are NaN. Row 0 takes snapshots, and gives each away once it has passed it."""
    layer = Layer(shape, 17, page_size)
    snapshots = range(layer.length // page_size)
    expected, pages = layer.whole(device, snapshots), layer.pages()
    layer.start(device, snapshots, drafts=True).step((0, 0, 1), (1, 0, 2))
    ends, sealed = [1, 2], 0
    for step in ([(3, 1), (0, 0)], [(3, 3), (2, 0)], [(2, 0), (3, 2)], [(3, 2), (1, 1)], [(1, 1), (3, 3)]):
        spans = [(row, ends[row], ends[row] + 1 + drafts, right) for row, (drafts, right) in enumerate(step)]
        for (row, begin, _, right), out in zip(spans, layer.step(*spans), strict=True):
            ends[row] = begin + 1 + right
            assert same_bits(out[: 1 + right], expected[begin : ends[row]])
        for page in range(ROWS + sealed, ROWS + (sealed := ends[0] // page_size)):
            assert same_bits(layer.pages()[page], pages[page])
            for pool in layer.pools:
                pool[page] = 7
    assert (layer.pages()[ROWS : ROWS + sealed] == 7).all() and sealed
    for end, out in zip(ends, layer.step((0, ends[0], 17), (1, ends[1], 17)), strict=True):
        assert same_bits(out, expected[end:])
    assert same_bits(layer.pages()[1:ROWS], pages[[ROWS - 1] * 2])


def check_group_norm(device, size, weights, gated):
    width = max(weights, 3 * size if weights == size < 1000 else 0)
    x, weight, gates = torch.randn(6, width), torch.randn(weights), torch.randn(6, width) * 3
    expected = (torch.rms_norm(x.view(6, -1, size), [size], eps=0.01) * weight.view(-1, size)).flatten(1)
    got, alone = column_slice(torch.zeros(6, width)), torch.zeros(1, width)
    device.group_norm(got, column_slice(x), weight, size, 0.01, count_of(5), column_slice(gates) if gated else None)
    device.group_norm(alone, column_slice(x[3:]), weight, size, 0.01, count_of(1), gates[3:] if gated else None)
    finish(device)
    assert_close(got[:5], (expected * silu(gates) if gated else expected)[:5], atol=1e-6, rtol=3e-6)
    assert not got[5].any() and same_bits(alone[0], got[3])


@pytest.mark.parametrize("shape", SHAPES + REAL_SHAPES, ids=str)
def test_it_matches_the_reference(cpu, reference, shape):
    check_reference(cpu, reference, shape)


@pytest.mark.parametrize("shape", [*SHAPES, (True, 2, 1, 16, 80, 2)], ids=str)
@pytest.mark.parametrize("page_size", [2, 4])
def test_spans_snapshots_and_drafts_change_no_bit(open_kind, kind, shape, page_size):
    check_chunks_and_snapshots(open_kind(kind), shape, page_size=page_size)
    check_drafts(open_kind(kind), shape, page_size)


def test_threads_and_the_tier_change_no_bit(open_kind, tier):
    layer = Layer(REAL_SHAPES[0], 9, 4)
    assert same_bits(layer.whole(open_kind("portable", 1)), layer.whole(open_kind(tier, 3)))


def test_a_span_that_skips_positions_is_an_error(cpu):
    layer = Layer(SHAPES[0], 13, 4).start(cpu)
    layer.step((0, 0, 2))
    with pytest.raises(Exception, match="does not go on from its row's state"):
        layer.step((0, 3, 4))


@pytest.mark.parametrize("size, weights, gated", NORMS)
def test_group_norm(open_kind, kind, size, weights, gated):
    check_group_norm(open_kind(kind), size, weights, gated)
