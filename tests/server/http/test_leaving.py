"""A router that stops while it has peers leaves its open requests to them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.etcd import EtcdCluster
from tests.fleet import REPLY_SECONDS
from tests.routers import Routers
from tests.server.mocked import HALTED, mock_worker
from tests.server.routes.cuts import sent_in, total

PATH = "/v1/completions"
WHOLE = {"prompt": [5], "max_tokens": 300, "ignore_eos": True, "return_token_ids": True, "seed": 1}
STREAM = WHOLE | {"stream": True}


@pytest.mark.slow
def test_what_outlasts_the_shutdown_timeout_goes_on_at_another_router(tiny):
    with (
        EtcdCluster() as etcd,
        Routers(tiny, etcd.url, 2, "--shutdown-timeout", 0.1) as fleet,
        mock_worker(tiny, ",".join(fleet.endpoints), step_seconds=0.2) as worker,
        ThreadPoolExecutor() as pool,
    ):
        fleet.wait_for("ready")
        leaving, staying = fleet.routers
        with leaving.http.stream("POST", leaving.url + PATH, json=STREAM) as response:
            read = next(pieces := response.iter_bytes())
            worker.step_seconds, unstreamed = HALTED, pool.submit(leaving.post, PATH, WHOLE)
            leaving.wait_until(lambda: leaving.metric("baton_open_requests") == 2)
            leaving.process.send_signal(signal.SIGTERM)
            with pytest.raises(httpx.TransportError):
                for piece in pieces:
                    read += piece
        refusal = unstreamed.result(REPLY_SECONDS)
        assert refusal.status_code == 503 and "send the request to another" in refusal.text
        assert leaving.process.wait(REPLY_SECONDS) == 0 and "ERROR" not in leaving.log()

        worker.step_seconds, first = 0.001, sent_in(read)
        rest = staying.http.post(staying.url + PATH, json=STREAM, headers={"Last-Event-ID": first[-1].id})
        resumed = total(PATH, first + sent_in(rest.raise_for_status().content))
        assert resumed[1] == total(PATH, sent_in(staying.post(PATH, STREAM).content))[1]
        assert staying.metric("baton_resumed_streams_total") == 1
