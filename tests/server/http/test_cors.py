"""A real router, asked as a browser or a proxy would ask it."""

import socket

import httpx
import pytest

from tests.fleet import REPLY_SECONDS
from tests.server.mocked import mocked_fleet

PAGE, CHAT = "https://page.invalid", "/v1/chat/completions"


@pytest.fixture(scope="module")
def client(tiny):
    flags = ("--allowed-origins", f'["http://[::1]:3000", "{PAGE}"]', "--allowed-hosts", "a.invalid,llm.invalid")
    with mocked_fleet(tiny, *flags) as (fleet, _), httpx.Client(base_url=fleet.url, timeout=REPLY_SECONDS) as client:
        yield client


def test_a_page_that_is_listed_as_vllm_lists_it_reads_a_stream(client):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "stream": True}
    headers = {"Origin": PAGE, "Host": "llm.invalid"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "last-event-id,traceparent"}
    preflight = client.options(CHAT, headers=headers | asked)
    assert preflight.headers["access-control-allow-headers"] == "last-event-id,traceparent"
    stream = client.post(CHAT, json=body, headers=headers)
    for response in (preflight, stream):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, PAGE)
    assert stream.text.endswith("data: [DONE]\n\n")
    for other in ({"Origin": "https://other.invalid"}, {"Host": "other.invalid"}):
        assert client.post(CHAT, json=body, headers=headers | other).status_code == 403


@pytest.mark.parametrize(
    ("line", "status"),
    [(b"/flush_cache HTTP/1.1", 200), (b"/flush_cache HTTP/1.0", 403), (b"/v1/models HTTP/1.0", 200)],
)
def test_a_proxy_that_adds_no_header_reaches_only_client_routes(client, line, status):
    with socket.create_connection((client.base_url.host, client.base_url.port), REPLY_SECONDS) as link:
        link.sendall(b"GET %b\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n" % line)
        assert int(link.recv(1 << 16).split()[1]) == status


def test_tokenize_takes_up_to_2048_texts(client):
    assert client.post("/tokenize", json={"prompt": ["a"] * 2048}).json()["count"] == [1] * 2048
    refusal = client.post("/tokenize", json={"prompt": ["a"] * 2049}).json()["error"]["message"]
    assert refusal == "prompt has 2049 texts; the limit is 2048"
