import random
from functools import partial

import pytest

from baton.plan.cost import Network, Size, Window, draft_sizes, forward_size, interpolate
from baton.plan.cost_fit import fit_linear, fit_network
from baton.plan.step_costs import choose_shapes, take_samples
from baton.sim.layout import Batch
from engine.limits import Limits


def test_a_curve_starts_at_zero_and_goes_on_past_its_end():
    curve = [(2, 4.0), (4, 5.0)]
    assert [interpolate(curve, count) for count in (0, 1, 2, 3, 4, 8)] == [0, 2, 4, 4.5, 5, 7]
    assert interpolate([(2, 4.0), (4, 3.0)], 100) == 3


@pytest.mark.parametrize("window", [None, Window(1, 1.0), Window(7, 0.5), Window(40, 0.25)])
def test_attention_is_counted_as_token_by_token(window):
    starts, lengths = [0, 5, 30, 100, 6], [20, 1, 25, 3, 1]
    reach, share = (window.positions, window.share) if window else (1000, 0)
    rows = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    pairs = sum((1 - share) * (at + 1) + share * min(at + 1, reach) for row in rows for at in row)
    seen = [{key for at in row for key in range(max(0, at + 1 - reach), at + 1)} for row in rows]
    positions = sum((1 - share) * row.stop + share * len(keys) for row, keys in zip(rows, seen, strict=True))
    assert forward_size(Batch(starts, lengths, 0, 5, 0, 50), window) == Size(50, 50, 5, positions, pairs, 5)


def test_a_drafter_keeps_up_even_with_no_drafts_and_makes_a_pass_for_each():
    batch = Batch([10, 20, 0], [4, 4, 30], 2, 8, 0, 38)
    assert [(size.tokens, size.outputs) for size in draft_sizes(batch, None)] == [(38, 0)]
    sizes = draft_sizes(batch._replace(draft_steps=3), None)
    assert [(size.tokens, size.outputs) for size in sizes] == [(38, 3), (3, 3), (3, 3)]
    (blocks,) = draft_sizes(batch._replace(draft_steps=3), None, "DFLASH")
    assert (blocks.tokens, blocks.outputs) == (3 * 4 + 8, 9)


def test_a_drafter_that_rested_makes_up_its_positions_in_one_pass():
    batch = Batch([10, 20], [1, 1], 2, 2, 0, 2)
    assert not list(draft_sizes(batch._replace(drafter_rests=True), None))
    late, at_once = batch._replace(lags=[5, 0]), batch._replace(starts=[5, 20], lengths=[6, 1])
    assert list(draft_sizes(late, None)) == list(draft_sizes(at_once, None))


def test_no_price_is_negative():
    assert fit_linear([[1, 1, 0], [1, 3, 0]], [5, 11]) == pytest.approx([2, 3, 0])
    base, slope = fit_linear([[1, 1], [1, 3]], [5, 4])
    assert slope == 0 and 4 < base < 5


def test_a_fit_to_noisy_times_predicts_other_steps():
    truth, rng = (
        Network(0, 0, [(1, 0.02), (8, 0.025), (256, 0.4)], [(1, 0.005), (64, 0.04)], 2e-6, 1e-6),
        random.Random(0),
    )

    def size():
        tokens, start = int(2 ** rng.uniform(0, 8)), rng.randrange(1000)
        rows = rng.choice([1, min(tokens, 64)])
        return forward_size(Batch([start] * rows, [tokens // rows] * rows, 0, rows, 0, 0), None)

    sizes = [size() for _ in range(80)]
    fitted = fit_network([[each] for each in sizes], [truth.seconds(s) * rng.gauss(1, 0.03) for s in sizes], 0, 0, None)
    for each in (size() for _ in range(50)):
        assert fitted.seconds(each) == pytest.approx(truth.seconds(each), rel=0.08)


def test_a_profile_finds_the_stairs_of_small_steps():
    def seconds(size):  # a kernel that takes four rows at a time
        return 0.008 + 0.005 * -(-size.tokens // 4) + 2e-4 * size.outputs + 1e-6 * (size.positions + size.pairs)

    shapes = choose_shapes(Limits(context_length=1024, pages=1024, page_size=16, rows=64, step_tokens=512))
    sizes = [forward_size(shape.batch, None) for shape in shapes if shape.fitted]
    fitted = fit_network([[each] for each in sizes], list(map(seconds, sizes)), 0, 0, None)
    for rows in range(1, 9):
        size = forward_size(Batch([200] * rows, [1] * rows, rows, rows, 0, rows), None)
        assert fitted.seconds(size) == pytest.approx(seconds(size), rel=0.01)


@pytest.mark.parametrize(("seconds", "counts"), [(0.1, [1, 1]), (440, [40, 4]), (1e6, [141, 15])])
def test_a_short_step_is_timed_more_often_and_throughout_the_profile(seconds, counts):
    passed, shown = [], []

    def step(takes):
        passed.append(takes)
        return sum(passed)

    short, long = take_samples([partial(step, 1), partial(step, 100)], seconds, shown.append, lambda: sum(passed))
    assert [len(short), len(long)] == pytest.approx(counts, rel=0.05)
    assert max(short[0], sum(passed) - short[-1]) <= 101
    assert shown == sorted(shown) and shown[-1] <= 1
