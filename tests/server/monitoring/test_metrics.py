from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters import plain_adapter
from tests.disagg.weights.support import ok
from tests.fleet import Fleet

GAUGES = "baton_adapters_loaded", "baton_adapters_in_use", "baton_adapter_requests"


@pytest.mark.slow
def test_adapters_are_counted_and_never_named(tiny, tmp_path):
    def await_counts(*counts):
        fleet.wait_until(lambda: tuple(map(fleet.metric, GAUGES)) == counts)

    paths = [f"secret{at}={plain_adapter(tiny, tmp_path / str(at), seed=at)}" for at in range(4)]
    with ThreadPoolExecutor(4) as pool, Fleet(tiny, "--threads", 1, "--lora-paths", *paths) as fleet:
        await_counts(4, 0, 0)
        ok(fleet, "/pause_generation", {"mode": "in_place"})
        replies = [
            pool.submit(fleet.generate, input_ids=[3], sampling_params={"max_new_tokens": 1}, lora_path=name)
            for name in (None, "secret0", "secret0", "secret1")
        ]
        await_counts(4, 2, 3)
        ok(fleet, "/unload_lora_adapter", {"lora_name": "secret1"})
        await_counts(3, 2, 3)
        assert "secret" not in fleet.get("/metrics").text
        ok(fleet, "/continue_generation")
        assert all(reply.result(120)["output_ids"] for reply in replies)
        await_counts(3, 0, 0)
