"""The suffix drafter's kernels, stepped side by side with the reference device."""

import random

import pytest
import torch

from engine.device.buffers import Batch, Futures, IntParam, RealParam, Rows, Samples, Span, Spans, Suffixes
from engine.device.memory import lazy_zeros
from engine.device.reference import ReferenceDevice
from engine.spec.suffix import open_memory
from tests.engine.device.support import finish

ROWS, VOCAB, MOST = 4, 12, 4


class State:
    """Rows of few distinct tokens, under two salts and in few slots, so that entries are shared and contested."""

    def __init__(self, device, seed, length=100, slots=23):
        self.device, self.rng, self.length = device, random.Random(seed), length
        self.rows, self.spans = Rows(lazy_zeros, ROWS, length + 2 * MOST, 16), Spans(lazy_zeros, ROWS)
        self.futures, self.samples = Futures(lazy_zeros, ROWS), Samples(lazy_zeros, 3 * ROWS)
        self.batch = Batch(lazy_zeros, self.rows, self.spans, 3 * ROWS, 3 * ROWS)
        self.memory = open_memory(host := ReferenceDevice(), ROWS, slots)
        host.close()
        self.numbers = torch.Generator().manual_seed(seed)
        self.rows.tokens.random_(3, generator=self.numbers)
        self.rows.tokens[0] = torch.arange(length + 2 * MOST) % 3  # matches of full length, which overlap their drafts
        self.rows.ints[:, IntParam.NOISE_LOW : IntParam.NOISE_HIGH + 1].random_(-(2**31), 2**31, generator=self.numbers)
        self.rows.ints[:, IntParam.PROMPT_LENGTH] = 3
        self.rows.reals[1:3, RealParam.TEMPERATURE] = 1
        self.memory.scopes[:] = torch.tensor([[-7, 2**31 - 1, 5, 6]] * 2 + [[-7, 2**31 - 1, 8, 9], [1, 2, 3, -4]])

    def step(self):
        rng, samples, self.spans.count[0] = self.rng, self.samples, self.rng.randint(ROWS - 1, ROWS)
        for span, row in zip(self.spans.table, rng.sample(range(ROWS), ROWS), strict=True):
            begin = rng.choice([rng.randrange(4), self.length - rng.randrange(9), self.length - rng.randrange(9)])
            span[: Span.FUTURE] = torch.tensor([row, begin, begin + 3, 3, rng.random() < 0.9])
            self.futures.lengths[row], self.futures.ends[row] = begin + rng.randint(1, 3), begin + 3
        for output in range(len(samples.ids)):
            samples.logprobs[output] = float("nan") if rng.random() < 0.1 else -1
            ids = rng.sample(range(3), 3) + rng.sample(range(3, VOCAB), Suffixes.GUESSES - 3)
            shares = torch.tensor([rng.randrange(most) + 0.5 for most in (1500, 300, 100, 50, 50, 20, 1)] + [0])
            samples.top_ids[output, : len(ids)] = torch.tensor(ids)
            samples.top_logprobs[output, : len(ids)] = (shares / Suffixes.CERTAIN).log()
        self.memory.floor[0] = rng.choice([0, 0.05, 0.3])
        self.device.layout(self.batch)
        self.device.learn_suffixes(self.memory, samples, self.batch, self.futures)
        self.device.draft_suffixes(self.memory, self.rows, self.spans, self.futures, MOST)
        finish(self.device)
        drafts = [int(self.futures.ends[span[Span.ROW]] - span[Span.END]) for span in self.spans.table]
        return self.memory.entries.tolist(), self.rows.tokens.tolist(), drafts


def check_against_the_reference(device, reference, steps, **shape):
    got, expected, lengths = State(device, 0, **shape), State(reference, 0, **shape), set()
    for step in range(steps):
        result = got.step()
        assert result == expected.step(), step
        lengths |= set(result[-1])
    assert {0, MOST} < lengths
    return got.memory


def test_they_equal_the_reference(cpu, reference):
    memory = check_against_the_reference(cpu, reference, steps=20)
    assert memory.entries[:, 2].max() == Suffixes.MOST_SEEN


@pytest.mark.parametrize("kind", ["reference", "portable"])
@pytest.mark.slow_except("portable")
def test_a_row_searches_only_its_window(open_kind, kind):
    state = State(open_kind(kind), 0, length=(end := Suffixes.WINDOW + 10))
    state.rows.tokens.zero_()
    for row, at in enumerate((9, 10)):
        state.rows.tokens[row, at - 1 : at + 1], state.rows.tokens[row, end - 1] = torch.tensor([5, 6]), 5
        state.spans.table[row, : Span.FUTURE] = torch.tensor([row, 0, end, 1, 1])
    state.spans.count[0] = 2
    state.device.draft_suffixes(state.memory, state.rows, state.spans, state.futures, 1)
    finish(state.device)
    assert state.rows.tokens[:2, end].tolist() == [0, 6] and state.futures.ends[:2].tolist() == [0, end + 1]
