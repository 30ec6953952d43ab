"""Asks for a stream in each API's own words, and reads it as it comes."""

import json

import httpx

from tests.pairs.plain import BIAS
from tests.pairs.streams import MOST_TOKENS, SCHEMA

_SCHEMA_FIELDS = {
    "responses": {"text": {"format": {"type": "json_schema", "name": "word", "schema": SCHEMA}}},
    "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
_RESPONSE_FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "word", "schema": SCHEMA}}}


def read_over_http(routers, stream):
    """If a router dies, it goes on at the next."""
    (path, body), headers, read = _request(stream), {}, _READERS[stream.ask.api]
    for router in routers:
        try:
            with router.http.stream("POST", router.url + path, json=body | {"stream": True}, headers=headers) as reply:
                assert reply.status_code == 200, reply.read()
                for fields in _events(reply.iter_bytes()):
                    headers["Last-Event-ID"] = fields["id"]
                    if fields["data"] != "[DONE]":
                        event = json.loads(fields["data"])
                        assert not event.get("error"), event
                        read(stream, event)
            return
        except httpx.TransportError:
            if router is routers[-1]:
                raise


def read_in_python(llm, stream):
    options = _fields(stream) | {"max_tokens": MOST_TOKENS}
    is_chat = stream.ask.api == "LLM.chat"
    for piece in (
        llm.stream_chat(_turns(stream), **options) if is_chat else llm.stream_generate(stream.prompt, **options)
    ):
        stream.add(piece.text, piece.token_ids, piece.logprobs)
    stream.count = len(stream.ids)


def _turns(stream):
    return [{"role": "user", "content": stream.message}]


def _fields(stream):
    """Those that all but /generate spell alike, or nearly."""
    fields = stream.sampling | {"logit_bias": BIAS, "seed": stream.seed, "model": stream.adapter or "default"}
    if not (constraint := stream.constraint):
        return fields
    if constraint.kind == "json_schema":
        return fields | _SCHEMA_FIELDS.get(stream.ask.api, _RESPONSE_FORMAT)
    grammar = {constraint.kind: constraint.source}
    return fields | ({"structured_outputs": grammar} if constraint.kind == "structural_tag" else grammar)


def _request(stream):
    fields, openai = _fields(stream), {"max_tokens": MOST_TOKENS, "return_token_ids": True}
    match stream.ask.api:
        case "completions":
            return "/v1/completions", fields | openai | {"prompt": stream.prompt, "logprobs": 0}
        case "chat":
            return "/v1/chat/completions", fields | openai | {"messages": _turns(stream), "logprobs": True}
        case "responses":
            return "/v1/responses", fields | {"input": stream.message, "max_output_tokens": MOST_TOKENS}
        case "messages":
            return "/v1/messages", fields | {"messages": _turns(stream), "max_tokens": MOST_TOKENS}
    sampling = stream.sampling | {"logit_bias": BIAS, "sampling_seed": stream.seed, "max_new_tokens": MOST_TOKENS}
    sampling |= {stream.constraint.kind: stream.constraint.source} if stream.constraint else {}
    body = {"text": stream.prompt, "sampling_params": sampling, "lora_path": stream.adapter, "return_logprob": True}
    return "/generate", body


def _events(chunks):
    rest = b""
    for chunk in chunks:
        *frames, rest = (rest + chunk).split(b"\n\n")
        for frame in frames:
            yield dict(line.split(": ", 1) for line in frame.decode().split("\n") if not line.startswith(":"))


def _read_generate(stream, event):
    stream.ids, stream.logprobs = event["output_ids"], [row[0] for row in event["meta_info"]["output_token_logprobs"]]
    stream.text, stream.count = event["text"], event["meta_info"]["completion_tokens"]


def _read_completion(stream, event):
    (choice,) = event["choices"]
    stream.add(choice["text"], choice["token_ids"], choice["logprobs"]["token_logprobs"])
    stream.count = len(stream.ids)


def _read_chat(stream, event):
    (choice,) = event["choices"]
    rows = (choice["logprobs"] or {}).get("content", ())
    stream.add(choice["delta"].get("content") or "", choice.get("token_ids", ()), [row["logprob"] for row in rows])
    stream.count = len(stream.ids)


def _read_response(stream, event):
    if event["type"] == "response.output_text.delta":
        stream.add(event["delta"])
    elif event["type"] in ("response.completed", "response.incomplete"):
        stream.count = event["response"]["usage"]["output_tokens"]


def _read_message(stream, event):
    if event["type"] == "content_block_delta":
        stream.add(event["delta"]["text"])
    elif event["type"] == "message_delta":
        stream.count = event["usage"]["output_tokens"]


_READERS = {
    "generate": _read_generate,
    "completions": _read_completion,
    "chat": _read_chat,
    "responses": _read_response,
    "messages": _read_message,
}
