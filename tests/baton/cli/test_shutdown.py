"""SIGTERM lets open requests finish, up to a deadline. A second signal does not wait."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.sim.mock_worker import token_at
from tests.server.mocked import HALTED, mocked_fleet
from tests.server.streams import open_stream

REQUEST = {"input_ids": [5], "sampling_params": {"max_new_tokens": 50}}


def terminate(fleet):
    fleet.process.terminate()
    fleet.wait_until(lambda: fleet.get("/ready").status_code == 503)


def test_sigterm_admits_nothing_and_finishes_what_is_open(tiny):
    with mocked_fleet(tiny, step_seconds=HALTED) as (fleet, worker), ThreadPoolExecutor(1) as pool:
        unstreamed = pool.submit(fleet.generate, **REQUEST)
        with open_stream(fleet, "/generate", **REQUEST) as events:
            fleet.wait_until(lambda: fleet.metric("baton_open_requests") == 2)
            terminate(fleet)
            refused = fleet.post("/generate", REQUEST)
            assert refused.status_code == 503 and "shutting down" in refused.text
            assert fleet.get("/health").status_code == 200
            worker.step_seconds = 0.001
            *_, last = events
        assert last["output_ids"] == unstreamed.result(30)["output_ids"] == [token_at(each) for each in range(1, 51)]
        assert fleet.process.wait(20) == 0 and "Traceback" not in fleet.log()


@pytest.mark.parametrize(("timeout", "second_signal"), [(1, None), (600, signal.SIGTERM)])
@pytest.mark.slow_except("600")
def test_the_deadline_or_a_second_signal_ends_streams_properly(tiny, timeout, second_signal):
    with mocked_fleet(tiny, "--shutdown-timeout", timeout, step_seconds=HALTED) as (fleet, _):
        with open_stream(fleet, "/generate", **REQUEST) as events:
            if second_signal:
                terminate(fleet)
            fleet.process.send_signal(second_signal or signal.SIGTERM)
            (last,) = events
        assert last["meta_info"]["finish_reason"] == {"type": "abort", "message": "the server is shutting down"}
        assert fleet.process.wait(20) == 0 and f"have {timeout} s to finish" in fleet.log()
