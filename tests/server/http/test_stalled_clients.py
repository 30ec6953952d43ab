"""Clients that stop sending or reading are cut off, and patient or slow ones are not."""

import http.client
import json
import socket
import time

import pytest

from server.limits import MAX_BODY_BYTES, MAX_HEADER_BYTES
from tests.server.mocked import HALTED, mocked_fleet
from tests.server.streams import open_stream

TIMEOUT, QUEUE = 1, 2
ENDLESS = {"input_ids": [5], "stream": True, "return_logprob": True, "sampling_params": {"max_new_tokens": None}}


@pytest.fixture(scope="module")
def mocked(tiny):
    with mocked_fleet(tiny, "--client-timeout", TIMEOUT, "--max-queued-requests", QUEUE) as both:
        yield both


@pytest.fixture
def fleet(mocked):
    fleet, worker = mocked
    yield fleet
    worker.step_seconds = 0.001
    fleet.wait_until(lambda: not fleet.metric("baton_open_requests"))
    assert "Traceback" not in fleet.log()


def connect(fleet, data):
    client = socket.create_connection(("127.0.0.1", int(fleet.url.rpartition(":")[2])), timeout=30)
    client.sendall(data)
    return client


def head(length, path="/generate"):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def response_to(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read().decode()


def test_a_client_that_stops_reading_is_cut_off_and_its_request_freed(fleet):
    body = json.dumps(ENDLESS).encode()
    with connect(fleet, head(len(body)) + body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert len(fleet.generate(input_ids=[5], sampling_params={"max_new_tokens": 9})["output_ids"]) == 9
        fleet.wait_until(lambda: fleet.metric("baton_stalled_clients_total", stopped="reading") == 1)
        fleet.wait_until(lambda: not fleet.metric("baton_open_requests") and not fleet.workers()[0]["running"])


def test_a_client_that_never_finishes_sending_is_cut_off(fleet):
    before = fleet.metric("baton_stalled_clients_total", stopped="sending")
    silent, *unfinished = [connect(fleet, data) for data in (b"", b"POST /gener", head(100) + b"{")]
    refused_early = connect(fleet, head(MAX_BODY_BYTES + 1) + b"{")
    assert [response_to(client)[0] for client in (*unfinished, refused_early)] == [408, 408, 413]
    for client in (silent, *unfinished, refused_early):
        with client:
            assert client.recv(1) == b""
    assert fleet.metric("baton_stalled_clients_total", stopped="sending") == before + 3


@pytest.mark.slow
def test_dripping_a_request_does_not_extend_its_time(fleet):
    with connect(fleet, head(10_000)) as client, pytest.raises(ConnectionError):
        for _ in range(600):
            client.sendall(b" ")
            time.sleep(0.05)


def test_waiting_for_a_reply_or_between_requests_is_no_stall(fleet, mocked):
    mocked[1].step_seconds = HALTED
    with (
        connect(fleet, b"GET /health HTTP/1.1\r\n\r\n") as idle,
        open_stream(fleet, "/generate", input_ids=[5], sampling_params={"max_new_tokens": 3}) as events,
    ):
        assert response_to(idle)[0] == 200
        with connect(fleet, b"") as later:
            assert later.recv(1) == b""  # so the timeout has passed for the other two
        mocked[1].step_seconds = 0.001
        assert len(list(events)[-1]["output_ids"]) == 3
        idle.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert response_to(idle)[0] == 200


@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 431)])
def test_the_limit_on_headers_leaves_out_the_body(fleet, excess, status):
    body = b'{"prompt": "Hi"}' + b" " * 200 * (not excess)
    start = head(len(body), "/tokenize")[:-2] + b"padding: "
    with connect(fleet, start.ljust(MAX_HEADER_BYTES + excess - 4, b"x") + b"\r\n\r\n" + body) as client:
        assert response_to(client)[0] == status


def test_a_request_takes_its_place_in_the_queue_only_when_its_body_is_whole(fleet):
    body = json.dumps(ENDLESS).encode()
    stalled = [connect(fleet, head(len(body))[:-2] + b"expect: 100-continue\r\n\r\n") for _ in range(QUEUE + 1)]
    assert all(client.recv(100).startswith(b"HTTP/1.1 100") for client in stalled)  # each has passed the gate
    for client in stalled:
        client.sendall(body)
    assert sorted(client.recv(12)[-3:] for client in stalled) == [b"200"] * QUEUE + [b"429"]
    for client in stalled:
        client.close()


def test_a_full_queue_is_a_429_before_the_body_is_sent(fleet):
    with open_stream(fleet, "/generate", **ENDLESS), open_stream(fleet, "/generate", **ENDLESS):
        with connect(fleet, head(1000)) as client:
            assert response_to(client)[0] == 429
        assert fleet.post("/tokenize", {"prompt": "Hi"}).status_code == 200
