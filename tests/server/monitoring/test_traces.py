"""Spans, as a collector receives them from a real router."""

import signal
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from engine.errors import LaunchError
from server.monitoring.tracer import open_tracer
from tests.adapters import plain_adapter
from tests.fleet import Fleet
from tests.processes import wait_until
from tests.server.apis import APIS, CHAT, CONVERSING, asking
from tests.server.mocked import HALTED, mock_worker, mocked_fleet

PARENT, SECRET = "00f067aa0ba902b7", "zebra crossing"


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.url, self.bodies, self.awake = f"http://127.0.0.1:{self.server_port}", [], threading.Event()
        self.awake.set()

    def spans(self):
        batches = [batch for body in self.bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans]
        return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]

    def span(self, trace):
        (span,) = wait_until(lambda: [each for each in self.spans() if int.from_bytes(each.trace_id) == trace])
        return span, {each.key: plain(each.value) for each in span.attributes}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.server.awake.wait(120)
        self.send_response(200)
        self.end_headers()


def plain(value):
    kind = value.WhichOneof("value")
    return list(map(plain, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


def child_of(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled:02x}"}


@contextmanager
def collecting():
    with Collector() as collector, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        threading.Thread(target=collector.serve_forever, args=(0.02,)).start()
        try:
            yield collector, ("--otlp-traces-endpoint", collector.url, "--served-model-name", "tiny")
        finally:
            collector.awake.set()
            collector.shutdown()


@contextmanager
def traced(model):
    with collecting() as (collector, flags), mocked_fleet(model, *flags) as both:
        yield collector, *both


@pytest.fixture(scope="module")
def rig(tiny):
    with traced(tiny) as all:
        yield all


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS, ids=lambda api: api.path)
def test_every_api_gives_a_child_span_with_counts_and_no_text(rig, api, stream):
    (collector, fleet, _), trace = rig, 100 + 2 * APIS.index(api) + stream
    answer = api.ask(fleet, asking(SECRET, 12))
    response = api.post(fleet, asking(SECRET, 12), stream, headers=child_of(trace))
    span, said = collector.span(trace)
    operation = "chat" if api in CONVERSING else "text_completion"
    assert (span.name, span.parent_span_id.hex(), span.kind) == (f"{operation} tiny", PARENT, span.SPAN_KIND_SERVER)
    expected = {
        "http.route": api.path,
        "http.response.status_code": 200,
        "gen_ai.operation.name": operation,
        "gen_ai.usage.input_tokens": answer.prompt_tokens,
        "gen_ai.usage.output_tokens": 12,
        "gen_ai.response.finish_reasons": ["length"],
        "baton.request_id": response.headers["x-request-id"],
        "baton.workers": [fleet.workers()[0]["id"]],
        "baton.failovers": 0,
    }
    assert {name: said[name] for name in expected} == expected and not span.status.code
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert said["gen_ai.latency.time_in_queue"] > 0 and 0 < said["gen_ai.latency.time_to_first_token"] < seconds
    assert not any(text.encode() in body for text in (SECRET, answer.text) for body in collector.bodies)


def test_a_refusal_quotes_nothing_and_probes_and_unsampled_calls_give_no_span(rig):
    collector, fleet, _ = rig
    fleet.http.get(f"{fleet.url}/health", headers=child_of(1))
    CHAT.post(fleet, asking("Hi", 1), headers=child_of(2, sampled=False))
    assert CHAT.post(fleet, asking("Hi", 1), headers={"traceparent": "00-nonsense"}).status_code == 200
    assert SECRET in CHAT.post(fleet, asking("Hi", 1) | {"model": SECRET}, headers=child_of(3)).text
    fleet.http.get(f"{fleet.url}/v1/responses/{SECRET}", headers=child_of(4))
    assert collector.span(3)[1]["http.response.status_code"] == 404
    assert collector.span(4)[0].name.startswith("GET /v1/responses/{")
    assert not {1, 2} & {int.from_bytes(span.trace_id) for span in collector.spans()}
    assert not any(b"zebra" in body for body in collector.bodies)


@pytest.mark.slow
def test_a_span_names_the_adapter_that_replied(tiny, tmp_path):
    adapter = "--lora-paths", f"sql={plain_adapter(tiny, tmp_path / 'sql')}"
    with collecting() as (collector, flags), Fleet(tiny, "--threads", 1, *flags, *adapter) as fleet:
        for trace, (asked, name) in enumerate([("tiny:sql", "sql"), ("tiny", "tiny")], 1):
            assert CHAT.post(fleet, asking("Hi", 1) | {"model": asked}, headers=child_of(trace)).status_code == 200
            span, said = collector.span(trace)
            assert span.name == f"chat {name}" and said["gen_ai.request.model"] == said["gen_ai.response.model"] == name


@pytest.mark.slow
def test_a_span_names_each_worker_of_a_failover(tiny):
    with traced(tiny) as (collector, fleet, first):
        first.step_seconds, endpoint = HALTED, fleet.get("/server_info").json()["worker_endpoint"]
        (lost,), body = fleet.workers(), CHAT.body(asking("Hi", 3)) | {"stream": True}
        with (
            fleet.http.stream("POST", fleet.url + CHAT.path, json=body, headers=child_of(1)) as response,
            mock_worker(tiny, endpoint),
        ):
            (heir,) = fleet.wait_until(lambda: [it for it in fleet.workers()[1:] if it["state"] == "ready"])
            first.stop()
            response.read()
        said = collector.span(1)[1]
        assert (said["baton.workers"], said["baton.failovers"]) == ([lost["id"], heir["id"]], 1)


@pytest.mark.slow
def test_a_collector_that_hangs_holds_up_no_request_and_no_shutdown(tiny, monkeypatch):
    for name, value in {"EXPORTER_OTLP_TIMEOUT": 600, "BSP_MAX_QUEUE_SIZE": 4, "BSP_MAX_EXPORT_BATCH_SIZE": 2}.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    with traced(tiny) as (collector, fleet, _):
        collector.awake.clear()
        fleet.wait_until(lambda: CHAT.ask(fleet, asking("Hi", 1)) and collector.bodies)
        assert [CHAT.ask(fleet, asking("Hi", 2)).output_tokens for _ in range(20)] == [2] * 20
        fleet.process.send_signal(signal.SIGTERM)
        assert fleet.process.wait(25) == 0  # the SDK would wait for 30 s
        assert len(collector.bodies) == 1 and "WARNING" not in fleet.log()


@pytest.mark.parametrize("endpoint", ["localhost:4317", "grpc://localhost:4317", "http://user:hidden@localhost:4318"])
def test_an_address_that_cannot_work_is_refused(endpoint):
    with pytest.raises(LaunchError, match="HTTP address") as refusal, open_tracer(endpoint, "tiny"):
        pass
    assert "hidden" not in str(refusal.value)


def test_the_extra_is_needed_only_with_the_flag(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    monkeypatch.delitem(sys.modules, "server.monitoring.otlp", raising=False)
    with open_tracer(None, "tiny") as tracer:
        assert tracer is None
    with pytest.raises(LaunchError, match=r"pip install 'baton-serve\[otel\]'"), open_tracer("http://localhost", ""):
        pass
