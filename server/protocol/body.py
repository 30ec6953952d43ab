"""Reads and validates request bodies, so that every refusal names the field at fault."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import Request

from engine.errors import RequestError, suggestion
from server.limits import MAX_JSON_CONTAINERS, MAX_JSON_DEPTH, MAX_JSON_STRINGS, MAX_JSON_VALUES, MAX_NAME_CHARACTERS
from server.protocol.responses import HttpError

T = TypeVar("T")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _none_if_empty(value: Any) -> Any:
    return None if value in ("", {}, []) else value


OrEmpty = Annotated[T | None, BeforeValidator(_none_if_empty)]  # for a type that has no empty value of its own
Integer = Annotated[int, BeforeValidator(_whole)]  # JSON has one kind of number, so 16.0 will do
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of the wrong type costs one error, not millions
Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


class Body(BaseModel):
    """A JSON object in a request. A field that it does not declare is refused unless it asks for nothing."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, protected_namespaces=())

    harmless: ClassVar[frozenset[str]] = frozenset()  # cannot change a reply, whatever their value
    lacking: ClassVar[dict[str, tuple[Any, ...]]] = {}  # features we lack, each with its other ways to say "off"
    on_if_object: ClassVar[frozenset[str]] = frozenset()  # those of them that even {} turns on

    def refuse_unsupported(self, path: str = "") -> None:
        for name, value in (self.model_extra or {}).items():
            is_off = _is_off(value) and not (name in self.on_if_object and isinstance(value, dict))
            if is_off or name in self.harmless or value in self.lacking.get(name, ()):
                continue
            near = None if name in self.lacking else suggestion(name[:64], type(self).model_fields)
            raise RequestError(path + name[:64], "is not supported" + (f"; did you mean {near}?" if near else ""))
        for name, value in self.__dict__.items():
            if isinstance(value, Body):
                value.refuse_unsupported(f"{path}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                for index, each in enumerate(value):
                    each.refuse_unsupported(f"{path}{name}[{index}].")


def _is_off(value: Any) -> bool:
    return all(map(_is_off, value.values())) if isinstance(value, dict) else not value


B = TypeVar("B", bound=Body)


async def read_body(request: Request, shape: type[B]) -> B:
    data = b"".join([chunk async for chunk in request.stream()])  # the gate limits its size
    if len(data) > MAX_JSON_CONTAINERS:
        _check_counts(data)
    try:
        body = shape.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False)) from None
    body.refuse_unsupported()
    return body


def _check_counts(data: bytes) -> None:
    """Before parsing: a full-sized body of tiny values would take seconds and gigabytes, with every stream waiting."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_JSON_STRINGS + 2)
    outside_strings = b"".join(pieces[::2])
    for kind, count, most in (
        ("strings", len(pieces) // 2, MAX_JSON_STRINGS),
        ("lists and objects", outside_strings.count(b"[") + outside_strings.count(b"{"), MAX_JSON_CONTAINERS),
        ("values", outside_strings.count(b",") + 1, MAX_JSON_VALUES),
    ):
        if count > most:
            raise HttpError(413, f"the request body has more than {most} {kind}")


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
