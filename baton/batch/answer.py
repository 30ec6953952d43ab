"""Answers one line by calling its route in this process. A row depends only on the input, the model and the terms."""

import asyncio
import logging
from typing import Any

import msgspec
from starlette.types import Message

from baton.batch.input_file import InputFile
from baton.batch.line import ID_PREFIXES, BadLine, custom_id_of, decoded, url_and_body
from baton.batch.output_file import Terms
from baton.launch.offline import wait_for_room
from engine.errors import LaunchError
from engine.identity import digest_of
from server.app import create_app
from server.http.gate import Gate
from server.service import Service

log = logging.getLogger(__name__)

_DROPPED = ("stream", "stream_options", "rid", "request_id")  # two lines with one id could not run at once
_ATTEMPTS = 3  # for a line whose workers are lost while they serve it
_RETRY_SECONDS = 0.005


class Answerer:
    def __init__(self, service: Service, lines: InputFile, terms: Terms) -> None:
        self._lines, self._terms = lines, terms
        self._service, self._app = service, Gate(create_app(service), service)
        self._turn = asyncio.Lock()  # those that found no room try again one by one

    async def answer(self, line: bytes, index: int, name: str) -> dict[str, Any]:
        """The fields of its row. Raises Unavailable or LaunchError."""
        custom_id = None
        try:
            custom_id = custom_id_of(request := decoded(line))
            url, body = url_and_body(request)
        except BadLine as error:
            return _refusal(custom_id, "invalid_line", str(error))
        if (first := self._lines.earlier_with(custom_id, index)) is not None:
            # Without its id, or it would take the other's place for whoever looks rows up by id.
            return _refusal(None, "duplicate_custom_id", f"row {first + 1} already has the custom_id {custom_id!r}")
        body = {field: value for field, value in body.items() if field not in _DROPPED}
        if body.get("seed") is None:  # of 52 bits, which a reader that holds numbers as doubles keeps
            body["seed"] = int(digest_of(index, msgspec.json.encode(request, order="sorted"))[:13], 16)
        if url == "/v1/responses":  # no line may depend on whether another has ended
            body["store"] = False
        variables = {} if body.get("chat_template_kwargs") is None else body["chat_template_kwargs"]
        if url != "/v1/completions" and self._terms.day != "0" and isinstance(variables, dict):
            body["chat_template_kwargs"] = variables | {
                "strftime_now": variables.get("strftime_now") or self._terms.day
            }
        status, reply = await self._post_patiently(url, msgspec.json.encode(body))
        if (held := self._service.context_length) < self._terms.context_length and _may_have_met(held, reply):
            raise LaunchError(
                f"row {index + 1} needs the context of {self._terms.context_length} tokens that this job began with,"
                f" but the KV pool holds {held}; run it again with more memory free, or see --max-total-tokens"
            )
        if status == 200:
            _make_repeatable(reply, ID_PREFIXES[url], name)
        failure = reply["error"] if status != 200 else None
        return {
            "custom_id": custom_id,
            "response": {"status_code": status, "request_id": f"req_{name}", "body": reply},
            "error": failure and {"code": failure["code"] or failure["type"], "message": failure["message"]},
        }

    async def _post_patiently(self, url: str, body: bytes) -> tuple[int, Any]:
        failures = 0
        while True:
            status, reply = await self._post(url, body)
            failures += status == 503 and reply["error"]["code"] == "generation_failed" and not reply["error"]["param"]
            if status not in (429, 503) or failures == _ATTEMPTS:
                return status, reply
            async with self._turn:
                await asyncio.sleep(_RETRY_SECONDS)
                await wait_for_room(self._service, 1, 1)

    async def _post(self, url: str, body: bytes) -> tuple[int, Any]:
        unread, sent = [{"type": "http.request", "body": body}], list[Message]()

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future[Message]()  # this client never leaves

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(body))]
        scope = {"type": "http", "http_version": "1.1", "method": "POST", "path": url, "query_string": b""}
        try:
            await self._app(scope | {"headers": headers}, receive, send)
        except Exception:  # a bug, which has been answered with a 500
            log.exception("a line failed")
        return sent[0]["status"], msgspec.json.decode(b"".join(each["body"] for each in sent[1:]))


def _refusal(custom_id: Any, code: str, message: str) -> dict[str, Any]:
    return {"custom_id": custom_id, "response": None, "error": {"code": code, "message": message}}


def _may_have_met(context_length: int, reply: dict[str, Any]) -> bool:
    """If not, a longer context would give the same reply. Usage counts all of its choices together."""
    if error := reply.get("error"):
        return error["code"] == "context_length_exceeded"
    reasons = [choice["finish_reason"] for choice in reply.get("choices", ())]
    is_cut = "length" in reasons or reply.get("status") == "incomplete"
    return is_cut and reply["usage"]["total_tokens"] >= context_length


def _make_repeatable(reply: dict[str, Any], prefix: str, name: str) -> None:
    """The clock, a random id and what the cache happened to hold would differ in the next run."""
    for item in reply.get("output", ()):
        item["id"] = item["id"].replace(reply["id"].removeprefix(prefix), name)
    reply["id"] = prefix + name
    reply.update({field: 0 for field in ("created", "created_at", "completed_at") if reply.get(field)})
    for details in reply["usage"].values():
        if isinstance(details, dict) and "cached_tokens" in details:
            details["cached_tokens"] = 0
