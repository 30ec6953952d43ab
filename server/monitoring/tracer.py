"""What the server tells a tracer. Without `--otlp-traces-endpoint` there is none, and OpenTelemetry is not loaded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from typing import Protocol
from urllib.parse import urlsplit

from disagg.routing.record import Record
from engine.errors import LaunchError
from server.protocol.events import Usage


class Span(Protocol):
    """Of one HTTP request."""

    def notice(self, record: Record) -> None:
        """One of its choices has changed."""

    def count(self, usage: Usage, finish_reasons: Sequence[str], arrived: float, adapter: str) -> None:
        """Its generation is over. `arrived` is when its body was whole, on the monotonic clock.

        `adapter` is the name of its first choice's, or empty for the base model.
        """

    def end(self, status: int, has_raised: bool) -> None:
        """Status 0 is a client that left first."""


class Tracer(Protocol):
    def begin(self, method: str, route: str, headers: Mapping[bytes, bytes], request_id: str) -> Span | None:
        """None if the request is not sampled. `route` is a path's pattern, or empty if it has none."""


@contextmanager
def open_tracer(endpoint: str | None, model_name: str) -> Iterator[Tracer | None]:
    """Raises LaunchError."""
    if not endpoint:
        yield None
        return
    url = _traces_url(endpoint)
    try:
        otlp = import_module("server.monitoring.otlp")
    except ImportError as error:
        advice = "pip install 'baton-serve[otel]'"
        raise LaunchError(f"--otlp-traces-endpoint needs OpenTelemetry ({error}); run: {advice}") from None
    with closing(otlp.OtlpTracer(url, model_name)) as tracer:
        yield tracer


def _traces_url(text: str) -> str:
    """The text is not quoted in an error, as it may hold a key. /server_info would show one, too."""
    with suppress(ValueError):
        parts = urlsplit(text)
        is_bare = parts.username is None and not parts.query
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and is_bare:
            return text if parts.path.strip("/") else f"{parts.scheme}://{parts.netloc}/v1/traces"
    raise LaunchError(
        "--otlp-traces-endpoint must be a collector's HTTP address, such as http://127.0.0.1:4318, and not its gRPC"
        " one; give any key in OTEL_EXPORTER_OTLP_HEADERS"
    )
