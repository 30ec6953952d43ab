"""JSON responses, and errors in OpenAI's envelope."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.responses import Response

from engine.errors import RequestError

encode_json = msgspec.json.Encoder().encode  # writes null for an infinity, so the result is always valid JSON

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class HttpError(Exception):
    """A refusal with its own status. A RequestError is a 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def envelope(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Json:
        return Json(self.envelope(), self.status, _HEADERS.get(self.status))


@contextmanager
def spelled(names: Mapping[str, str]) -> Iterator[None]:
    """Rename the field of a RequestError from the engine's spelling to the route's."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.field, error.field), error.problem) from None
