"""schemathesis makes requests from our own description, valid and not, and none gets a 500.

FUZZ_SCALE=75 pytest tests/server/routes/test_openapi.py --timeout 0 is a longer run.
"""

import json
import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from server import app
from server.app import ROUTES
from tests.fleet import Fleet
from tests.mutations import SCALE

POSTED, GOT = ({route.path for route in ROUTES if method in route.methods} for method in ("POST", "GET"))
GOOD = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 2}},
    "/inference/v1/generate": {"token_ids": [1, 2], "sampling_params": {"max_tokens": 2}},
}


def one_field_at_a_time(good, drawn):
    """A whole drawn body nearly always fails an early check, and so would leave the later code untried."""
    for name, value in drawn.items() if isinstance(drawn, dict) else ():
        is_nested = isinstance(good.get(name), dict) and isinstance(value, dict)
        for each in one_field_at_a_time(good[name], value) if is_nested else [value]:
            yield good | {name: each}


@pytest.fixture(scope="module")
def fleet(tiny):
    flags = ("--prefill-workers", 0, "--context-length", 512, "--trainer-timeout", 1, "--max-queued-requests", 16)
    with Fleet(tiny, *flags, env={"HF_HUB_OFFLINE": "1"}) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def local_values(tiny):
    """For the fields that could name another host. The port is ours, and takes no connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield {
            "/update_weights_from_disk": {"model_path": str(tiny)},
            "/init_weights_update_group": {"master_address": "127.0.0.1", "master_port": reserved.getsockname()[1]},
        }


def test_the_description_is_valid_and_has_every_body():
    description = json.loads(json.dumps(app.description()))
    schemathesis.openapi.from_dict(description).validate()
    with_body = {path for path, each in description["paths"].items() if "requestBody" in each.get("post", ())}
    also_got = {"/release_memory_occupation", "/resume_memory_occupation", "/workers"}
    read_none = {"/post_process_weights", "/sleep", "/pause"}
    assert with_body == POSTED - (GOT - also_got) - read_none
    chat = description["components"]["schemas"]["ChatRequest"]["properties"]
    assert {"messages", "temperature", "response_format"} <= chat.keys()


@pytest.mark.slow
def test_no_request_gets_a_500(fleet, local_values):
    description = fleet.get("/openapi.json").json()
    schema, statuses = schemathesis.openapi.from_dict(description), {}
    for operation in (result.ok() for result in schema.get_all_operations()):
        for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:

            @seed(0)
            @settings(
                max_examples=4 * SCALE,
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                if case.path in local_values:
                    case.body = (case.body if isinstance(case.body, dict) else {}) | local_values[case.path]
                if case.path == "/init_weights_update_group" and SCALE == 1:
                    case.body["world_size"] = 0  # refused, since waiting for a trainer takes seconds
                status = case.call(base_url=fleet.url, timeout=60).status_code
                assert status < 500, (case.path, case.body)
                statuses.setdefault(case.path, []).append(status)
                for body in one_field_at_a_time(GOOD[case.path], case.body) if case.path in GOOD else ():
                    status = fleet.http.post(fleet.url + case.path, content=json.dumps(body, default=str)).status_code
                    assert status < 500, (case.path, body)
                    statuses[case.path].append(status)

            check()
        fleet.post("/end_weight_update")
        fleet.post("/continue_generation")
        fleet.post("/wake_up")
    assert statuses.keys() == description["paths"].keys() and "Traceback" not in fleet.log()
    assert all(200 in statuses[path] for path in GOOD) and fleet.metric("baton_generated_tokens_total")
    assert fleet.get("/ready").status_code == 200
