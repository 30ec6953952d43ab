"""Reads server-sent events."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tests.fleet import Fleet


@contextmanager
def open_stream(fleet: Fleet, path: str, **body: Any) -> Iterator[Iterator[Any]]:
    """The events of a streamed request. Leaving the block closes the connection."""
    with fleet.http.stream("POST", fleet.url + path, json=body | {"stream": True}) as response:
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"].startswith("text/event-stream")
        yield _events(response.iter_lines())


def all_events(fleet: Fleet, path: str, **body: Any) -> list[Any]:
    with open_stream(fleet, path, **body) as events:
        return list(events)


def _events(lines: Iterator[str]) -> Iterator[Any]:
    for line in filter(None, lines):
        if line.startswith("id: "):
            continue
        if line == "data: [DONE]":
            return
        yield json.loads(line.removeprefix("data: "))
    raise AssertionError("the stream ended without [DONE]")
