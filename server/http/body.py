"""Reads and validates request bodies, so that every refusal names the field at fault."""

from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from engine.errors import RequestError
from server.http.responses import HttpError
from server.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_STRINGS, MAX_JSON_VALUES
from server.protocol.body import Body

B = TypeVar("B", bound=Body)


async def read_body(request: Request, shape: type[Body]) -> Body:
    return parse_body(b"".join([chunk async for chunk in request.stream()]), shape)  # the gate limits its size


def parse_body(data: bytes, shape: type[B]) -> B:
    check_counts(data, "the request body")
    try:
        body = shape.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False)) from None
    body.refuse_unsupported()
    return body


def check_counts(data: bytes, subject: str) -> None:
    """Before parsing: a full-sized body of tiny values would take seconds and gigabytes, with every stream waiting."""
    if len(data) <= MAX_JSON_CONTAINERS:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_JSON_STRINGS + 2)
    outside_strings = b"".join(pieces[::2])
    for kind, count, most in (
        ("strings", len(pieces) // 2, MAX_JSON_STRINGS),
        ("lists and objects", outside_strings.count(b"[") + outside_strings.count(b"{"), MAX_JSON_CONTAINERS),
        ("values", outside_strings.count(b",") + 1, MAX_JSON_VALUES),
    ):
        if count > most:
            raise HttpError(413, f"{subject} has more than {most} {kind}")


def _refusal(errors: list[ErrorDetails]) -> Exception:
    if errors[0]["type"] == "json_invalid":
        if "recursion limit" in (problem := errors[0]["ctx"]["error"]):
            return HttpError(400, f"the request body's JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
        return HttpError(400, f"the request body is not valid JSON: {problem}")
    if not errors[0]["loc"]:
        return HttpError(400, "the request body must be a JSON object")
    # Each branch of a union reports an error. The branch that got furthest is the one that the client meant.
    branches = [each for each in errors if each["loc"][0] == errors[0]["loc"][0]]
    error = max(branches, key=lambda each: (len(_path(each)), not each["type"].endswith("_type")))
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in _path(error))[1:]
    if error["type"] == "missing":
        return RequestError(field, "is required")
    subject, _, demand = error["msg"].partition(" should ")
    return RequestError(field, f"must {demand}" if demand else f"is invalid: {subject}")


def _path(error: ErrorDetails) -> list[int | str]:
    """The error's place in the JSON, without the names that pydantic gives to a union's branches."""
    return [part for part in error["loc"] if isinstance(part, int) or not _is_branch(part)]


def _is_branch(part: str) -> bool:
    return part in ("str", "int", "bool", "constrained-str") or "[" in part or part[:1].isupper()
