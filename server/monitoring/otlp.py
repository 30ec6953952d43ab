"""Spans in OpenTelemetry's conventions, sent over OTLP/HTTP by a thread of the SDK's, from a bounded queue.

A span holds no text from a request or its reply: not even an error's message or a path, which may quote one.
"""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from socket import gethostname
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from disagg.routing.record import Record
from engine.errors import LaunchError
from server.protocol.events import Usage

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2.0  # that a shutdown waits for the collector
_PARENT_HEADERS = (b"traceparent", b"tracestate")
_COMPLETING_ROUTES = ("/v1/completions", "/generate", "/inference/v1/generate")  # the others take a conversation


class OtlpTracer:
    def __init__(self, url: str, model_name: str) -> None:
        """The SDK reads its OTEL_ variables: for sampling, headers, the service's name and the queue."""
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # it would log each retry, and each bad header
        release = version("baton-serve")
        ours = Resource.create({"service.name": "baton", "service.version": release, "host.name": gethostname()})
        try:
            self._provider = TracerProvider(
                resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
            )
            self._provider.add_span_processor(BatchSpanProcessor(_Exporter(url)))
        except ValueError as error:
            raise LaunchError(f"OpenTelemetry refuses one of its OTEL_ variables: {error}") from None
        self._tracer, self._model_name = self._provider.get_tracer("baton", release), model_name
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, method: str, route: str, headers: Mapping[bytes, bytes], request_id: str) -> "OtlpSpan | None":
        given = {name.decode(): headers[name].decode("latin-1") for name in _PARENT_HEADERS if name in headers}
        attributes: dict[str, Any] = {"http.request.method": method, "baton.request_id": request_id}
        if route:
            attributes["http.route"] = route
        if b"last-event-id" in headers:
            attributes["baton.resumed"] = True
        name, parent = f"{method} {route}".strip(), self._propagator.extract(given)
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        operation = "text_completion" if route in _COMPLETING_ROUTES else "chat"
        return OtlpSpan(span, operation, self._model_name) if span.is_recording() else None

    def close(self) -> None:
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)  # it takes no deadline of its own
        flush.start()
        flush.join(_FLUSH_SECONDS)


class OtlpSpan:
    def __init__(self, span: trace.Span, operation: str, model_name: str) -> None:
        self._span, self._operation, self._model_name = span, operation, model_name
        self._records: dict[Record, None] = {}
        self._accepted: tuple[Record, float] | None = None  # the first that a worker took, and when
        self._first_token: float | None = None
        self._has_failed = False

    def notice(self, record: Record) -> None:
        self._records[record] = None
        if self._accepted is None and record.is_accepted:
            self._accepted = record, time.monotonic()
        if self._first_token is None and record.tokens:
            self._first_token = time.monotonic()

    def count(self, usage: Usage, finish_reasons: Sequence[str], arrived: float, adapter: str) -> None:
        model = adapter or self._model_name
        records, self._has_failed = list(self._records), "error" in finish_reasons
        params, accepted, first_token = records[0].request.params, self._accepted, self._first_token
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "baton",
            "gen_ai.request.model": model,
            "gen_ai.response.model": model,
            "gen_ai.request.choice.count": len(finish_reasons),
            "gen_ai.request.max_tokens": params.max_new_tokens,
            "gen_ai.request.temperature": params.temperature,
            "gen_ai.request.top_p": params.top_p,
            "gen_ai.response.finish_reasons": finish_reasons,
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
            # These two are vLLM's.
            "gen_ai.latency.time_in_queue": accepted and accepted[1] - arrived + accepted[0].queue_seconds,
            "gen_ai.latency.time_to_first_token": first_token and first_token - arrived,
            "baton.workers": list(dict.fromkeys(worker for each in records for worker in each.served_by)),
            "baton.failovers": sum(each.failovers for each in records),
            "baton.retractions": sum(each.stats.retractions for each in records),
            "baton.weight_versions": list(dict.fromkeys(label for each in records for label, _ in each.versions)),
        }
        self._span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        self._span.update_name(f"{self._operation} {model}")

    def end(self, status: int, has_raised: bool) -> None:
        if status:
            self._span.set_attribute("http.response.status_code", status)
        if status >= 500 or has_raised or self._has_failed:  # a stream can fail after its 200
            kind = "generation_failed" if self._has_failed else str(max(status, 500))
            self._span.set_attribute("error.type", kind)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class _Exporter(OTLPSpanExporter):
    """Says once that the collector is lost, and once that it is back."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._url, self._is_reached = url, True

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result, was_reached = super().export(spans), self._is_reached
        self._is_reached = result == SpanExportResult.SUCCESS
        if was_reached and not self._is_reached:
            log.warning("the collector at %s takes no spans; they are dropped until it does", self._url)
        elif self._is_reached and not was_reached:
            log.info("the collector at %s takes spans again", self._url)
        return result
