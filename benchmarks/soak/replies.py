"""Reads the reply of any route, streamed or not, into one form."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import httpx

from benchmarks.soak.fault import Fault
from benchmarks.soak.traffic import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES, Json

_IMPOSSIBLE = -9999.0  # the OpenAI routes' logprob where /generate has null
_ABORTED = "the request was aborted"
_RESPONSE_ENDS = {"completed": "stop", "incomplete": "length", "failed": "abort"}
_MESSAGE_ENDS = {"end_turn": "stop", "max_tokens": "length", "pause_turn": "abort"}


class Refused(Fault):
    """An error in place of a reply, or of its rest."""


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
    finish: str | None = None  # None if its client never got the end
    matched: str | int | None = None
    spans: list[Span] | None = None  # only /generate and chat report them
    has_tokens: bool = True
    usage: tuple[int, int] | None = None  # the tokens of the prompt and of the reply, if it has only text

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class Reply:
    """It may be read over several connections, each of which goes on where the last broke off."""

    def __init__(self, route: str, body: Json) -> None:
        count, has_tokens = body.get("sampling_params", body).get("n", 1), route not in (RESPONSES, MESSAGES)
        self.choices = [Choice(list(body.get("input_ids", [])), has_tokens=has_tokens) for _ in range(count)]
        self.last_id = ""
        self._route, self._body, self._events = route, body, 0

    def read(self, http: httpx.Client, url: str = "", most: int | None = None, **options: Any) -> bool:
        """False if it has hung up, after `most` events. Streams from /generate must be incremental."""
        headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
        with http.stream("POST", url + self._route, json=self._body, headers=headers, **options) as response:
            if response.status_code != 200:
                raise Refused(f"{response.status_code} {response.read().decode()}")
            events = _frames(response) if self._body.get("stream") else [{"data": response.read().decode()}]
            for count, fields in enumerate(events, 1):
                if fields["data"] == "[DONE]":
                    break
                self._take(json.loads(fields["data"]))
                self.last_id = fields.get("id", "")
                if count == most:
                    return False
        if not all(choice.finish for choice in self.choices):
            raise Fault("a reply ended with a choice unfinished")
        return True

    def _take(self, event: Json | list[Json]) -> None:
        if isinstance(event, dict):
            if (error := event.get("response", event).get("error")) and error["message"] != _ABORTED:
                raise Refused(error["message"])
            if event.get("sequence_number", self._events) != self._events:
                raise Fault(f"event {self._events} of a stream is numbered otherwise: {event}")
        self._events += 1
        for place, part in enumerate(event if isinstance(event, list) else event.get("choices", [event])):
            choice = self.choices[part.get("index", place)]
            if choice.finish and part.get("type") not in ("ping", "message_stop"):
                raise Fault(f"a choice went on after its end: {part}")
            _READERS[self._route](choice, part)


def _frames(response: httpx.Response) -> Iterator[dict[str, str]]:
    rest = b""
    for data in response.iter_bytes():  # iter_lines would also break at the line separators of Unicode
        *frames, rest = (rest + data).split(b"\n\n")
        for frame in frames:
            yield dict(line.partition(": ")[::2] for line in frame.decode().split("\n"))


def ask(http: httpx.Client, route: str, body: Json) -> list[Choice]:
    (reply := Reply(route, body | {"stream": False})).read(http)
    return reply.choices


def token_of(id: int, row: list[tuple[str, Any]]) -> Token:
    """A row holds a text and a logprob for the token, and then for each alternative."""
    return Token(id, row[0][1], {text: _IMPOSSIBLE if logprob is None else logprob for text, logprob in row})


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


def _read_response(choice: Choice, event: Json) -> None:
    if event.get("type") == "response.output_text.delta":
        choice.text += event["delta"]
    elif finish := _RESPONSE_ENDS.get((response := event.get("response", event)).get("status")):
        text = "".join(part["text"] for item in response["output"] for part in item["content"])
        if response is not event and text != choice.text:
            raise Fault(f"a response's text is {text!r}, but its deltas add up to {choice.text!r}")
        choice.text, choice.finish = text, finish
        choice.usage = response["usage"]["input_tokens"], response["usage"]["output_tokens"]


def _read_message(choice: Choice, event: Json) -> None:
    delta = event.get("delta", event)
    choice.text += "".join(part.get("text", "") for part in event.get("content", [delta]))
    if reason := delta.get("stop_reason"):
        usage, choice.finish = event["usage"], _MESSAGE_ENDS[reason]
        choice.usage = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]


def _tokens(ids: list[int], rows: list[list[tuple[str, Any]]]) -> list[Token]:
    return [token_of(*pair) for pair in zip(ids, rows, strict=True)] if rows else list(map(Token, ids))


def _with_masks(tokens: list[Token], info: Json) -> list[Token]:
    if "output_token_sampling_mask" not in info:
        return tokens
    rows = zip(tokens, info["output_token_sampling_mask"], info["output_token_sampling_logprobs"], strict=True)
    return [token._replace(mask=mask, mask_logprobs=logprobs) for token, mask, logprobs in rows]


_READERS: dict[str, Callable[[Choice, Json], None]]
_READERS = {GENERATE: _read_generate, COMPLETIONS: _read_completion, CHAT: _read_chat}
_READERS |= {RESPONSES: _read_response, MESSAGES: _read_message}
