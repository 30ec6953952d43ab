import pytest

from disagg.workers.topology import workers_on_one_host
from engine.settings import Settings


@pytest.mark.parametrize(
    ("flags", "sharers"),
    [
        ({}, [2, 2]),
        ({"dp_size": 3}, [4, 4]),
        ({"tp_size": 2}, [1, 1]),
        ({"tp_size": 2, "dp_size": 2, "prefill_tp_size": 2}, [3, 3]),
        ({"dp_size": 2, "enable_dp_attention": True, "prefill_tp_size": 2, "decode_workers": 2}, [1, 2, 2]),
    ],
)
def test_only_ranks_that_divide_the_model_alike_count_as_sharing_it(flags, sharers):
    assert [each.parallel.weight_sharers for each in workers_on_one_host(Settings.of(**flags))] == sharers
