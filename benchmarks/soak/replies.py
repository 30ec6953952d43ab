"""Reads the reply of any route, streamed or not, into one form."""

import json
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import httpx

from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import CHAT, COMPLETIONS, GENERATE, Json

_IMPOSSIBLE = -9999.0  # the OpenAI routes' logprob where /generate has null


class Refused(Exception):
    """The fleet did not accept the request, because no decode worker was ready."""


class Token(NamedTuple):
    """Whatever was not asked for is None."""

    id: int
    logprob: float | None = None
    top: dict[str, float] | None = None  # the token itself and its alternatives, by their text
    mask: list[int] | None = None
    mask_logprobs: Any = None


class Span(NamedTuple):
    version: str
    start: int
    end: int


@dataclass
class Choice:
    prompt: list[int] = field(default_factory=list)
    prompt_rows: list[Any] = field(default_factory=list)
    scored_by: str | None = None
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    calls: list[Json] = field(default_factory=list)  # each has an id, a name and arguments
    finish: str | None = None
    matched: str | int | None = None
    spans: list[Span] | None = None  # /v1/completions reports none

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


def events(http: httpx.Client, route: str, body: Json, **options: Any) -> Generator[Json, None, None]:
    """An unstreamed reply is one event. Closing the iterator hangs up."""
    with http.stream("POST", route, json=body, **options) as response:
        if response.status_code == 503 and b"no worker is ready" in response.read():
            raise Refused
        if response.status_code != 200:
            raise Fault(f"a request was lost: {response.status_code} {response.read().decode()}")
        if not body.get("stream"):
            yield json.loads(response.read())
            return
        rest = b""
        for data in response.iter_bytes():  # iter_lines would also break at the line separators of Unicode
            *frames, rest = (rest + data).split(b"\n\n")
            for frame in frames:
                if (payload := frame.partition(b"data: ")[2]) == b"[DONE]":
                    return
                if "error" in (event := json.loads(payload)):
                    raise Fault(f"a stream was lost: {event}")
                yield event
    raise Fault("a stream was cut off")


def ask(http: httpx.Client, route: str, body: Json) -> list[Choice]:
    """Streams from /generate must be incremental."""
    count = body.get("sampling_params", body).get("n", 1)
    choices = [Choice(list(body.get("input_ids", []))) for _ in range(count)]
    for event in events(http, route, body):
        parts = event if isinstance(event, list) else event.get("choices", [event])
        for place, part in enumerate(parts):
            choice = choices[part.get("index", place)]
            if choice.finish:
                raise Fault(f"a choice went on after its end: {part}")
            _READERS[route](choice, part)
    if not all(choice.finish for choice in choices):
        raise Fault("a reply ended with a choice unfinished")
    return choices


def _read_generate(choice: Choice, part: Json) -> None:
    info = part["meta_info"]
    rows = [
        [(text, logprob) for logprob, _, text in (own, *(top or ()))]
        for own, top in zip_longest(info.get("output_token_logprobs", ()), info.get("output_top_logprobs", ()))
    ]
    choice.tokens += _with_masks(_tokens(part["output_ids"], rows), info)
    choice.text += part["text"]
    choice.prompt_rows += info.get("input_token_logprobs", ())
    choice.scored_by = info["input_weight_version"]
    choice.spans = [Span(**each) for each in info["weight_versions"]]
    if finish := info["finish_reason"]:
        choice.finish, choice.matched = finish["type"], finish.get("matched")


def _read_completion(choice: Choice, part: Json) -> None:
    columns = [(part["logprobs"] or {}).get(name, ()) for name in ("tokens", "token_logprobs", "top_logprobs")]
    _read_openai(choice, part, [[(text, logprob), *top.items()] for text, logprob, top in zip(*columns, strict=True)])
    choice.text += part["text"]


def _read_chat(choice: Choice, part: Json) -> None:
    rows = (part["logprobs"] or {}).get("content", ())
    _read_openai(
        choice, part, [[(each["token"], each["logprob"]) for each in (row, *row["top_logprobs"])] for row in rows]
    )
    message = part.get("delta") or part["message"]
    choice.text += message.get("content") or ""
    for call in message.get("tool_calls", ()):
        if "id" in call:
            choice.calls.append({"id": call["id"], **call["function"]})
        else:
            choice.calls[call["index"]]["arguments"] += call["function"]["arguments"]
    if info := part.get("meta_info"):
        choice.tokens = _with_masks(choice.tokens, info)
        choice.spans = [Span(**each) for each in info["weight_versions"]]


def _read_openai(choice: Choice, part: Json, rows: list[list[tuple[str, Any]]]) -> None:
    choice.prompt = part.get("prompt_token_ids", choice.prompt)
    choice.tokens += _tokens(part.get("token_ids", []), rows)
    choice.finish, choice.matched = part["finish_reason"], part.get("matched_stop")


def _tokens(ids: list[int], rows: list[list[tuple[str, Any]]]) -> list[Token]:
    """A row holds a text and a logprob for the token, and then for each alternative."""
    if not rows:
        return [Token(id) for id in ids]
    return [
        Token(id, row[0][1], {text: _IMPOSSIBLE if logprob is None else logprob for text, logprob in row})
        for id, row in zip(ids, rows, strict=True)
    ]


def _with_masks(tokens: list[Token], info: Json) -> list[Token]:
    if "output_token_sampling_mask" not in info:
        return tokens
    rows = zip(tokens, info["output_token_sampling_mask"], info["output_token_sampling_logprobs"], strict=True)
    return [token._replace(mask=mask, mask_logprobs=logprobs) for token, mask, logprobs in rows]


_READERS = {GENERATE: _read_generate, COMPLETIONS: _read_completion, CHAT: _read_chat}
