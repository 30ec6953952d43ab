import random

import pytest

from baton.bench.load.results import Result, Spread, Targets, summarize


def result(sent, *bursts):
    made = Result(sent, input_tokens=10)
    for burst in bursts:
        made.add(*burst)
    return made


def test_tokens_of_a_burst_share_its_wait():
    summary = summarize([result(0, (1, 2), (2, 4), (5, 1)), result(2, (4, 1))])
    assert (summary.seconds, summary.output_tokens, summary.output_tokens_per_second) == (5, 8, 1.6)
    assert summary.ttft_ms == Spread(1500, 1000, 2000, 2000, 2000)
    assert summary.itl_ms == Spread(800, 250, 3000, 3000, 3000)
    assert summary.gap_ms == Spread(2000, 1000, 3000, 3000, 3000)
    assert summary.tpot_ms == Spread(800, 800, 800, 800, 800)
    assert summary.e2e_ms == Spread(3500, 2000, 5000, 5000, 5000)


@pytest.mark.parametrize(
    ("targets", "good"),
    [({}, 3), ({"ttft_ms": 1000}, 2), ({"tpot_ms": 999}, 2), ({"gap_ms": 999}, 1), ({"e2e_ms": 2000}, 1)],
)
def test_goodput_counts_completed_requests_within_the_targets(targets, good):
    cut = result(0, (0.5, 100))
    cut.fail(10, "cut")
    results = [result(0, (1, 1), (2, 1), (3, 1)), result(0, (3, 1), (4, 4)), result(0, (1, 1)), cut, result(0)]
    summary = summarize(results, Targets(**targets))
    assert (summary.good_requests, summary.goodput, summary.good_share) == (good, good / 10, good / 5)
    assert (summary.completed, summary.output_tokens, summary.failures) == (3, 9, {"cut": 1, "no tokens": 1})


def test_a_run_with_nothing_completed_has_no_latencies():
    for results in ([], [result(0)]):
        summary = summarize(results, Targets(ttft_ms=1))
        assert (summary.ttft_ms, summary.itl_ms, summary.goodput, summary.failed) == (None, None, 0, len(results))


def test_the_order_of_results_does_not_matter():
    rng = random.Random(0)
    results = [result(0, *((step + rng.random(), rng.randint(1, 4)) for step in range(20))) for _ in range(50)]
    assert summarize(results) == summarize(results[::-1])
