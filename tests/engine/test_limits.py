import pytest

from engine.errors import LaunchError
from engine.limits import GIB, Footprint, fit_limits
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
