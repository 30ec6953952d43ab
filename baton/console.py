"""What the commands print: loading progress and the line that says where to send requests."""

import json
import shlex
import sys
from typing import Self

from disagg.logs import CLEAR_LINE


class ProgressLine:
    """One line that is redrawn on a terminal, and gone after its `with` block. Elsewhere, plain lines."""

    def __init__(self) -> None:
        self.live = sys.stderr.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self.live:
            self.write("")

    def write(self, line: str) -> None:
        print(f"{CLEAR_LINE}{line}" if self.live else f"{line}\n", end="", file=sys.stderr, flush=True)


class Progress(ProgressLine):
    """A bar on a terminal. Elsewhere, a line for each quarter of the work."""

    def __init__(self, title: str, verb: str = "Loading") -> None:
        super().__init__()
        self._title, self._verb = title, verb
        self._quarter = -1

    def show(self, fraction: float) -> None:
        if self.live:
            self.write(f"{self._verb} [{'#' * round(20 * fraction):-<20}] {fraction:.0%}")
        elif int(4 * fraction) > self._quarter:
            self._quarter = int(4 * fraction)
            self.write(f"{self._verb} {self._title}: {fraction:.0%}")


def announce(url: str, has_chat: bool) -> None:
    if has_chat:
        path, body = "chat/completions", json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    else:
        path, body = "completions", json.dumps({"prompt": "Once upon a time"})
    curl = f"curl {url}/v1/{path} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
    print(f"Ready at {url}\n  {curl}", flush=True)
