"""JSON responses, and errors in OpenAI's envelope or Anthropic's."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from disagg.routing.fleet import Overloaded, Unavailable
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable, UpdateFailed
from engine.errors import PromptTooLong, RequestError
from server.errors import GenerationFailed, UnknownModel
from server.protocol.body import Body

encode_json = msgspec.json.Encoder().encode  # writes null for an infinity, so the result is always valid JSON

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class ErrorDetail(Body):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Body):
    error: ErrorDetail


class AnthropicErrorDetail(Body):
    type: str
    message: str


class AnthropicError(Body):
    type: Literal["error"]
    error: AnthropicErrorDetail


class HttpError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def envelope(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Json:
        return Json(self.envelope(), self.status, HEADERS.get(self.status))


class AnthropicHttpError(HttpError):
    def envelope(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


REFUSALS: dict[Any, Callable[[Any], HttpError]] = {
    HttpError: lambda error: error,
    UnknownModel: lambda error: HttpError(404, str(error), error.field, "model_not_found"),
    PromptTooLong: lambda error: HttpError(400, str(error), error.field, "context_length_exceeded"),
    RequestError: lambda error: HttpError(400, str(error), error.field),
    OutcomeUnknown: lambda error: HttpError(503, str(error), code="outcome_unknown"),
    StoreUnavailable: lambda error: HttpError(503, str(error), code="store_unavailable"),
    UpdateFailed: lambda error: HttpError(400, str(error)),
    Overloaded: lambda error: HttpError(429, str(error), code="overloaded"),
    Unavailable: lambda error: HttpError(503, str(error)),
    GenerationFailed: lambda error: HttpError(503, str(error), error.field, "generation_failed"),
    HTTPException: lambda error: HttpError(error.status_code, error.detail),  # an unknown path or method
    ClientDisconnect: lambda error: HttpError(400, "the request body was cut short"),
    Exception: lambda error: HttpError(500, "an internal error; the router's log has it, under the X-Request-Id"),
}


def refusal_of(error: Exception, path: str = "") -> HttpError:
    """In the words of the API that `path` belongs to."""
    refusal = next(translate(error) for kind, translate in REFUSALS.items() if isinstance(error, kind))
    if not path.startswith("/v1/messages"):
        return refusal
    message = str(refusal)
    if isinstance(error, PromptTooLong):  # Claude Code compacts its history on these words, and reads the numbers
        excess = f"{error.tokens} tokens > {error.context_length - 1} maximum, in a context of {error.context_length}"
        message = f"prompt is too long: {excess if error.tokens else message}"
    return AnthropicHttpError(refusal.status, message)
