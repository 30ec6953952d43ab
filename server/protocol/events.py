"""What a reply says, as it comes and in its order. Every API is a way to word these."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class Text(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class CallStarted(Struct, frozen=True, gc=False):
    index: int
    id: str
    name: str


class Arguments(Struct, frozen=True, gc=False):
    """More of a call's JSON."""

    index: int
    text: str


class End(Struct, frozen=True, gc=False):
    reason: Literal["stop", "length", "abort", "error", "refused", "tool_calls"]
    matched: str | int | None  # the stop string or stop token


Event = Text | Reasoning | CallStarted | Arguments | End


class Usage(Struct, frozen=True):
    prompt_tokens: int
    cached_tokens: int  # of those
    completion_tokens: int
    reasoning_tokens: int | None  # of those, if the reply could reason


class Call(Struct):
    index: int
    id: str | None  # it and the name are None if the call started in earlier events
    name: str | None
    arguments: str


class Output(Struct):
    """Some events, added up."""

    reasoning: str
    content: str
    calls: list[Call]

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Output":
        said, thought = [], []
        calls: dict[int, tuple[str | None, str | None, list[str]]] = {}
        for event in events:
            if type(event) is Text:
                said.append(event.text)
            elif type(event) is Reasoning:
                thought.append(event.text)
            elif type(event) is CallStarted:
                calls[event.index] = event.id, event.name, []
            elif type(event) is Arguments:
                calls.setdefault(event.index, (None, None, []))[2].append(event.text)
        joined = [Call(index, id, name, "".join(parts)) for index, (id, name, parts) in calls.items()] if calls else []
        return cls("".join(thought), "".join(said), joined)
