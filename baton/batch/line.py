"""One line of a batch's input, and what can be wrong with it."""

from typing import Any

import msgspec

from server.limits import MAX_BODY_BYTES

ID_PREFIXES = {"/v1/chat/completions": "chatcmpl-", "/v1/completions": "cmpl-", "/v1/responses": "resp_"}


class BadLine(Exception):
    pass


def decoded(line: bytes) -> Any:
    """`line` is without its line break."""
    if len(line) > MAX_BODY_BYTES:
        raise BadLine(f"the line is longer than the limit of {MAX_BODY_BYTES} bytes")
    try:
        line.decode()
        return msgspec.json.decode(line)
    except UnicodeError:
        raise BadLine("the line is not UTF-8; save the file as UTF-8") from None
    except (msgspec.MsgspecError, RecursionError) as error:
        raise BadLine(f"the line is not one whole JSON object: {error}") from None


def custom_id_of(request: Any) -> str | int:
    if not isinstance(request, dict):
        raise BadLine("the line must be one JSON object, with custom_id, method, url and body")
    if type(request.get("custom_id")) not in (str, int):
        raise BadLine("custom_id is required, and must be a string")
    return request["custom_id"]


def url_and_body(request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    method, url, body = request.get("method", "POST"), request.get("url"), request.get("body")
    if not isinstance(method, str) or method.upper() != "POST":
        raise BadLine("method must be POST")
    if not isinstance(url, str) or url not in ID_PREFIXES:
        raise BadLine(f"url must be one of {', '.join(ID_PREFIXES)}")
    if not isinstance(body, dict):
        raise BadLine("body is required, and must be an object")
    if body.get("return_meta_info"):
        raise BadLine("return_meta_info is not supported in a batch, since it differs from run to run")
    return url, body
