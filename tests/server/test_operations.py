"""One fleet as an operator would run it: three keys, links over TCP, a short queue, and everything logged."""

import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
import zmq

from disagg.sockets.transport import Dialer, Sockets
from engine.settings import FleetSettings
from server.app import ROUTES
from server.http.route import Role
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.garbage import malformed_frames
from tests.served import ALL_REMOTE, assert_all_pages_come_back

API_KEY, ADMIN_KEY, CLUSTER_KEY = "sk-client-3f9a1c", "sk-admin-77e0b2", "cluster-5d41402abc4b2a76"
QUEUE = 4
ZMQ_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01"
OPEN_PATHS = {"/health", "/ready", "/health_generate", "/metrics"}
FOR_CLIENTS = re.compile(
    r"(/inference)?/v1/(?!(un)?load_lora_adapter).*"
    r"|(/skyrl/v1)?/generate|/(de)?tokenize|.*_info|/get_weight_version|/openapi.json"
)


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    (key_file := tmp_path_factory.mktemp("keys") / "admin").write_text(ADMIN_KEY + "\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"tcp://localhost:{probe.getsockname()[1]}"
    flags = ("--api-key", API_KEY, "--admin-api-key-file", key_file, "--cluster-key", CLUSTER_KEY, *ALL_REMOTE)
    flags += ("--worker-endpoint", endpoint, "--max-queued-requests", QUEUE, "--log-level", "debug")
    flags += ("--status-interval", 0.2, "--speculative-algorithm", "NGRAM", "--speculative-num-steps", 2)
    with Fleet(tiny, *flags, key=API_KEY, cold=True) as fleet:
        yield fleet
    assert fleet.process.returncode == 0  # no thread or socket of the TCP links held it up


def request(seed, tokens=20):
    sampling = {"sampling_seed": seed, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": random.Random(seed).choices(range(256), k=70), "sampling_params": sampling}


def test_every_route_is_guarded(fleet):
    routes = [(method, route.path) for route in ROUTES for method in route.methods]
    for method, path in routes:
        keyless = fleet.http.request(method, fleet.url + path, headers={"Authorization": "Bearer wrong"})
        assert keyless.status_code == (200 if path in OPEN_PATHS else 401), path
        as_client = fleet.http.request(method, fleet.url + path)
        assert (as_client.status_code != 403) == bool(path in OPEN_PATHS or FOR_CLIENTS.fullmatch(path)), path
    assert {route.path for route in ROUTES if route.role == Role.OPEN} == OPEN_PATHS


def test_the_openai_client_sends_its_key_and_gets_a_request_id(fleet):
    messages = [{"role": "user", "content": "Hi"}]
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=API_KEY, max_retries=0) as client:
        assert client.chat.completions.create(model="", messages=messages, max_tokens=1)._request_id
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


def test_a_request_id_is_in_the_log_of_every_process(fleet):
    response = fleet.http.post(f"{fleet.url}/generate", json=request(1), headers={"X-Request-Id": "follow-me"})
    assert (response.status_code, response.headers["x-request-id"]) == (200, "follow-me")
    processes = {"router", "decode", "prefill"}
    fleet.wait_until(lambda: set(re.findall(r"^\S+ ([a-z]+).* DEBUG .*follow-me", fleet.log(), re.M)) == processes)


def test_metrics_and_the_status_line_follow_the_requests(fleet):
    expected = {
        "baton_time_to_first_token_seconds_count": 2,
        "baton_queue_time_seconds_count": 2,
        "baton_kv_transfer_seconds_count": 1,
        "baton_generated_tokens_total": 200,
        "baton_rank_prompt_tokens_total": 140,
        "baton_rank_cached_tokens_total": 64,
    }

    def read():
        return {name: fleet.metric(name, **{"role": "decode"} if "_rank_" in name else {}) for name in expected}

    before, body = read(), request(2, tokens=100)
    body["sampling_params"]["logit_bias"] = {"7": 100}  # it repeats itself, so drafts are accepted
    assert [fleet.generate(**body)["meta_info"]["cached_tokens"] for _ in range(2)] == [0, 64]
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert fleet.metric("baton_inter_token_latency_seconds_sum") > 0
    for name in ("spec_draft_tokens_total", "spec_accepted_tokens_total"):
        assert fleet.metric(f"baton_rank_{name}", role="decode", rank="0") == fleet.metric(f"baton_{name}") > 0
    fleet.wait_until(lambda: re.search(r"INFO \d+ open, .* output tok/s, KV \d+%, cache hits [1-9]", fleet.log()))


def test_ten_times_the_queue_gives_429s_and_loses_no_accepted_request(fleet):
    bodies = [request(seed, tokens=60) for seed in range(100, 104)]
    alone, refused_before = [fleet.generate(**body)["output_ids"] for body in bodies], refusals(fleet)

    def post(index):  # a pool that threads share can close a connection that one of them is using
        with httpx.Client(headers=fleet.http.headers, timeout=fleet.http.timeout, verify=False, trust_env=False) as own:
            return own.post(f"{fleet.url}/generate", json=bodies[index % 4])

    with ThreadPoolExecutor(10 * QUEUE) as pool:
        responses = list(pool.map(post, range(400)))
    for index, response in enumerate(responses):
        if response.status_code == 200:
            assert response.json()["output_ids"] == alone[index % 4]
        else:
            assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert 0 < refusals(fleet) - refused_before == sum(each.is_error for each in responses) <= 400 - QUEUE
    assert fleet.metric("baton_open_requests") == 0
    assert_all_pages_come_back(fleet)


def refusals(fleet):
    return fleet.metric("baton_http_responses_total", status="429")


@pytest.mark.parametrize("role", ["router", "prefill"])
def test_garbage_to_a_listener_is_dropped_and_counted(fleet, role):
    pid = (
        fleet.process.pid if role == "router" else next(each["pid"] for each in fleet.workers() if each["role"] == role)
    )
    ports = {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}
    (port,) = ports - {httpx.URL(fleet.url).port}
    before, frames = fleet.metric("baton_dropped_messages_total"), malformed_frames()
    for start in (b"", ZMQ_GREETING):  # ZMQ tells us only of the second
        with socket.create_connection(("127.0.0.1", port), timeout=30) as stranger, suppress(ConnectionResetError):
            stranger.sendall(start + random.Random(0).randbytes(500))
            while stranger.recv(1000):
                pass
    fleet.wait_until(lambda: fleet.metric("baton_dropped_messages_total") == before + 1)
    context = Sockets(FleetSettings(cluster_key=CLUSTER_KEY))
    member = Dialer(context, f"tcp://127.0.0.1:{port}", "member")
    for frame in frames:
        member.socket.send(frame, zmq.NOBLOCK)
    fleet.wait_until(lambda: fleet.metric("baton_dropped_messages_total") == before + 1 + len(frames))
    context.close()
    transferred = fleet.metric("baton_kv_transfer_bytes_total")
    assert len(fleet.generate(**request(port))["output_ids"]) == 20
    assert fleet.metric("baton_kv_transfer_bytes_total") > transferred


def test_a_worker_with_another_key_is_refused_and_says_why(fleet, tiny):
    endpoint = fleet.get("/server_info").json()["worker_endpoint"]
    with Command("worker", "--model-path", tiny, "--router", endpoint, "--cluster-key", "another-0123456789") as worker:
        assert worker.process.wait(LAUNCH_SECONDS) == 1
        assert worker.log().splitlines()[-1].endswith("refused this worker: their cluster keys differ")
    assert len(fleet.workers()) == 2 and "did not prove that it has the cluster key" in fleet.log()


def test_no_key_is_shown(fleet):
    children = psutil.Process(fleet.process.pid).children(recursive=True)
    shown = [fleet.log(), *(" ".join(child.cmdline()) for child in children)]
    shown += [fleet.get(path).text for path in ("/server_info", "/model_info", "/metrics", "/openapi.json")]
    assert len(children) >= 2 and not re.search(f"{API_KEY}|{ADMIN_KEY}|{CLUSTER_KEY}", "\n".join(shown))
    assert not any({API_KEY, ADMIN_KEY} & set(child.environ().values()) for child in children)
