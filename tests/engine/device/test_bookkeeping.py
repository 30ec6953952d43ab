"""The integer kernels, stepped side by side with the reference device on random plans."""

import random

import pytest
import torch

from engine.device.buffers import INT, Batch, Futures, Rows, Samples, Span, Spans
from engine.device.memory import lazy_zeros
from tests.engine.device.support import finish

ROWS, LENGTH, VOCAB = 6, 64, 3  # few tokens, so that drafts often match


class State:
    def __init__(self, device, seed):
        self.device = device
        self.rows, self.spans = Rows(lazy_zeros, ROWS, LENGTH, 16), Spans(lazy_zeros, ROWS)
        self.futures, self.samples = Futures(lazy_zeros, ROWS), Samples(lazy_zeros, 60)
        self.batch, self.counts = Batch(lazy_zeros, self.rows, self.spans, 60, 60), torch.zeros(ROWS, 2, dtype=INT)
        self.last_positions = torch.zeros(60, dtype=INT)
        choices, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
        self.rows.tokens.random_(VOCAB, generator=numbers)
        self.samples.ids.random_(VOCAB, generator=numbers)
        self.samples.logprobs.uniform_(-1, 0, generator=numbers)
        self.spans.confidence.fill_(-5)
        self.spans.count[0] = choices.randint(0, ROWS)
        for span, row in zip(self.spans.table, choices.sample(range(ROWS), ROWS), strict=True):
            begin, count, samples = choices.randint(0, 30), choices.randint(1, 6), choices.random() < 0.8
            if choices.random() < 0.6:
                self.futures.lengths[row] = choices.choice([begin] * 5 + [0])  # 0 is a missed publish
                self.futures.ends[row] = begin + choices.randint(0, 6)
                lag = int(min(self.futures.lengths[row], self.futures.ends[row] - begin))
                span[: Span.OFFSET] = torch.tensor([row, 0, count, 0, 1, 1, min(lag, 3)])
            else:
                outputs = choices.randint(samples, count)
                span[: Span.OFFSET] = torch.tensor([row, begin, begin + count, outputs, samples, 0, 0])

    def snapshot(self):
        finish(self.device)
        parts = self.rows, self.spans, self.futures, self.batch, self
        return [value.tolist() for part in parts for value in vars(part).values() if isinstance(value, torch.Tensor)]

    def step(self, narrow, floor):
        """Yields everything that the kernels may write, after each of them."""
        self.device.resolve(self.spans, self.futures)
        yield self.snapshot()
        self.device.layout(self.batch)
        yield self.snapshot()
        self.device.publish(self.counts, self.samples, self.batch, self.futures)
        yield self.snapshot()
        for _ in range(2):
            self.device.stash(self.samples, self.batch, self.futures, narrow, floor)
            yield self.snapshot()
            self.device.layout(self.batch)
            yield self.snapshot()
        self.batch.output_index = self.batch.output_index[:13]  # so that some spans find no room
        self.device.lay_out_blocks(self.batch, self.last_positions, VOCAB, 4 + narrow, 4)
        yield self.snapshot()
        self.device.stash_blocks(self.samples, self.batch, self.futures, 4, floor and 3 * floor)
        yield self.snapshot()


@pytest.mark.parametrize("options", [(False, None), (True, -0.9), (True, 0.0), (True, None)])
def test_bookkeeping_equals_the_reference(open_kind, reference, options):
    cpu, missed, accepted = open_kind("portable"), 0, 0
    for seed in range(60):
        got, expected = State(cpu, seed), State(reference, seed)
        assert list(got.step(*options)) == list(expected.step(*options)), seed
        missed, accepted = missed + int(got.futures.missed), accepted + int((got.counts[:, 1] > 1).sum())
    assert missed and accepted


def test_a_plan_too_large_for_its_batch_is_an_error(open_kind):
    state = State(open_kind("portable"), seed=0)
    state.spans.count[0], state.spans.table[0] = 1, torch.tensor([0, 0, 61, 1, 1, 0, 0, 0, 0])
    state.device.layout(state.batch)
    with pytest.raises(RuntimeError, match="layout: an index is out of range"):
        finish(state.device)
