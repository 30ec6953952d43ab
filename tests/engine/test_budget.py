import random

import pytest

from engine.budget import Footprint, fit_limits
from engine.errors import LaunchError
from engine.limits import GIB
from engine.settings import Settings

MIB = 1 << 20
MODEL = Footprint(weights=GIB, per_page_token=MIB, per_step_token=0, per_output=0)


def fit(memory=10 * GIB, drafts=0, workers_per_host=1, **settings):
    settings = Settings.of(**{"mem_fraction_static": 0.5, **settings})
    return fit_limits(settings, 8192, drafts, MODEL, memory, workers_per_host)


def test_the_pool_takes_what_the_weights_leave_of_a_workers_share():
    assert fit().pages * 16 == 4096
    assert fit(workers_per_host=2).pages * 16 == 1536


def test_the_context_is_the_models_or_what_the_pool_holds():
    assert fit(memory=100 * GIB).context_length == 8192
    assert fit().context_length == 4096
    assert fit(drafts=3).context_length == 4096 - 12
    assert fit(max_total_tokens=100).context_length == 96


def test_the_pool_is_no_larger_than_the_rows_can_fill():
    assert fit(memory=100 * GIB, max_running_requests=2, context_length=160).pages == 20


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"memory": 2 * GIB}, "not enough memory"),
        ({"workers_per_host": 8}, "not enough memory"),
        ({"max_total_tokens": 20_000}, "not enough memory"),
        ({"context_length": 5000}, "has 4096 tokens, but one request needs 5000"),
        ({"max_total_tokens": 15}, "has 0 tokens"),
        ({"context_length": 9000}, "more than the model's 8192"),
    ],
)
def test_what_cannot_fit_is_refused(settings, reason):
    with pytest.raises(LaunchError, match=reason):
        fit(**settings)


# For each token, Gemma 3 27B has 80 KiB in full layers and 416 in windowed ones. The hybrid is Qwen3.5-0.8B.
GEMMA = Footprint(GIB, 80 << 10, 0, 0, per_rolling_page=16 * 416 << 10, window=1024)
GPT_OSS = Footprint(GIB, 24 << 10, 0, 0, per_rolling_page=16 * 24 << 10, window=128)
HYBRID = Footprint(GIB, 12 << 10, 0, 0, per_rolling_page=19 * MIB)
MISTRAL = Footprint(GIB, 0, 0, 0, per_rolling_page=2 * MIB, window=4096)


def divide(footprint, pool=20 * GIB, drafts=0, **settings):
    settings = Settings.of(mem_fraction_static=0.5, **settings)
    return fit_limits(settings, 131072, drafts, footprint, 2 * (GIB + pool), 1)


def test_a_windowed_model_holds_a_context_that_the_same_memory_could_not_hold_whole():
    assert divide(Footprint(GIB, 496 << 10, 0, 0)).context_length == 42272
    assert divide(GEMMA).context_length > 1.5 * 42272
    assert divide(GEMMA, max_running_requests=16).context_length > 2.5 * 42272
    assert divide(GEMMA, 12 * GIB, context_length=131072).context_length == 131072
    assert divide(MISTRAL, GIB).context_length == 131072


@pytest.mark.parametrize("footprint", [GEMMA, GPT_OSS, MISTRAL], ids=["long windows", "short windows", "all windows"])
@pytest.mark.parametrize("pool", [1, 4, 20, 100])
def test_freeing_windows_costs_requests_of_any_length_a_tenth_of_their_room_at_most(footprint, pool):
    limits = divide(footprint, pool * GIB)
    undivided = pool * GIB // (16 * footprint.per_page_token + footprint.per_rolling_page)
    for pages in (2**each for each in range(13)):
        fit = min(limits.pages / pages, limits.rolling_pages / min(pages, limits.rolling_per_row))
        assert fit >= min(0.9 * undivided / pages, limits.rows)


@pytest.mark.parametrize(("footprint", "rows"), [(GEMMA, 16), (HYBRID, 256)], ids=["window", "recurrent"])
def test_neither_pool_runs_out_long_before_the_other_for_requests_of_a_few_thousand_tokens(footprint, rows):
    limits = divide(footprint, max_running_requests=rows)
    assert limits.rolling_pages / limits.rolling_per_row == pytest.approx(limits.pages * 16 / 4096, rel=0.02)


@pytest.mark.parametrize("footprint", [GEMMA, HYBRID, MISTRAL], ids=["window", "recurrent", "all windows"])
def test_both_pools_stay_within_memory_and_hold_one_request(footprint):
    rng = random.Random(0)
    for _ in range(300):
        pool, drafts = int(GIB * 2 ** rng.uniform(-3, 7)), rng.choice((0, 4))
        limits = divide(footprint, pool, drafts, page_size=16, max_running_requests=rng.choice((1, 8, 256)))
        assert footprint.of_pages(limits) <= pool
        assert limits.rolling_pages >= limits.rolling_per_row and limits.pages * 16 >= limits.row_length


def test_a_stated_pool_serves_as_many_short_requests_as_without_windows():
    limits = divide(GEMMA, max_total_tokens=8192)
    assert limits.rolling_pages == limits.pages == 512
    assert divide(GEMMA, 0, max_total_tokens=1024).rolling_pages == 64  # the weights alone take the fraction
    assert divide(HYBRID, max_total_tokens=8192).rolling_pages == 128


def test_rolling_pages_can_be_stated():
    assert divide(HYBRID, max_rolling_pages=1000).pages == (20 * GIB - 19_000 * MIB) // (16 * 12 << 10)
    with pytest.raises(LaunchError, match="--max-rolling-pages is 2, but one request needs 3"):
        divide(HYBRID, max_rolling_pages=2)
    with pytest.raises(LaunchError, match="not enough memory"):
        divide(HYBRID, max_rolling_pages=2000)
