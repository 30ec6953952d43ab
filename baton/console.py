"""What the commands print: loading progress and the line that says where to send requests."""

import json
import shlex
import sys
from typing import Self

from disagg.logs import CLEAR_LINE


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Progress:
    """One line that is redrawn on a terminal, and gone after its `with` block. Elsewhere, a line for each stage."""

    def __init__(self, title: str = "", verb: str = "Loading") -> None:
        self._title, self._verb, self._is_live = title, verb, sys.stderr.isatty()
        self._shown: set[object] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_live:
            self.write("", None)

    def show(self, fraction: float) -> None:
        """A bar, whose stages are the quarters of the work."""
        what = f"[{'#' * round(20 * fraction):-<20}]" if self._is_live else f"{self._title}:"
        self.write(f"{self._verb} {what} {fraction:.0%}", int(4 * fraction))

    def write(self, line: str, stage: object) -> None:
        if self._is_live:
            print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
        elif stage not in self._shown:
            self._shown.add(stage)
            say(line)


def announce(url: str, has_chat: bool) -> None:
    if has_chat:
        path, body = "chat/completions", json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    else:
        path, body = "completions", json.dumps({"prompt": "Once upon a time"})
    curl = f"curl {url}/v1/{path} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    print(f"Ready at {url}\n  {curl}", flush=True)
