"""A cursor over text that is still arriving.

Each method is a generator that yields while its answer depends on text to come. So a parser written with them reads
like one that has the whole text, and cannot depend on how the text was split. None of them copies or searches again
what it has passed, so their time is linear in the text.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from io import StringIO
from typing import TypeVar

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], object]

SPACES = " \t\r\n"
_SPACES = re.compile(f"[{SPACES}]*")
_IN_STRING = re.compile(r'[^"\\]*')
_OUTSIDE_STRING = re.compile(r'[^"{}\[\]<]*')  # markers begin with < or [
_WINDOW = 256  # characters looked at in one go; more than any marker has


class Reader:
    def __init__(self) -> None:
        self.at = 0  # set it back to read again
        self.length = 0
        self.ended = False
        self._text = StringIO()  # adding to a string would copy it for each token
        self._held_end = 0

    def add(self, text: str, last: bool) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)
        self.ended = last

    def since(self, start: int) -> str:
        return self._read(start, self.at - start)

    def sees(self, *options: str) -> Waiting[bool]:
        """Whether one of these comes next. An empty one never does."""
        options = tuple(filter(None, options))
        longest = max(map(len, options), default=0)
        while not (ahead := self._read(self.at, longest)).startswith(options):
            if self.ended or not any(each.startswith(ahead) for each in options):
                return False
            yield
        return True

    def breaks_off(self, *options: str) -> Waiting[bool]:
        """Pass over the rest of the text, if it is nothing or only the beginning of one of these."""
        longest = max(map(len, options), default=0)
        while any(each.startswith(self._read(self.at, longest + 1)) for each in ("", *options)):
            if self.ended:
                self.at = self.length
                return True
            yield
        return False

    def skip(self, wanted: str) -> Waiting[bool]:
        """Pass over `wanted`, if it comes next."""
        found = yield from self.sees(wanted)
        self.at += len(wanted) * found
        return found

    def take(self, wanted: str) -> Waiting[bool]:
        """Pass over `wanted` and any whitespace before it, or stay put."""
        start = self.at
        yield from self.run()
        if not (found := (yield from self.skip(wanted))):
            self.at = start
        return found

    def run(self, repeated: re.Pattern[str] = _SPACES) -> Waiting[str]:
        """Take the longest run of a class of characters."""
        start = self.at
        while self._pass(repeated) == self.length and not self.ended:
            yield
        return self.since(start)

    def rest(self, sink: Sink) -> Waiting[None]:
        while True:
            self._give(sink, self.length)
            if self.ended:
                return
            yield

    def until(self, sink: Sink, gap: str, *markers: str) -> Waiting[bool]:
        """Give `sink` the text before a marker, less any `gap` characters that lead to it. False if none came."""
        pattern, searched = _marker_or_its_beginning(markers), self.at
        while True:
            window = self._read(searched, _WINDOW)
            found, is_all = pattern.search(window), searched + len(window) == self.length
            assert found
            if kept := len(window[: found.start()].rstrip(gap)):
                self._give(sink, searched + kept)
            searched += found.start()
            if found[1]:
                return True
            if is_all and self.ended:
                self._give(sink, self.length)
                return False
            if is_all:
                yield

    def comes(self, marker: str) -> Waiting[bool]:
        """Whether `marker` is anywhere ahead."""
        start = self.at
        found = yield from self.until(len, "", marker)
        self.at = start
        return found

    def json(self, sink: Sink, *stops: str) -> Waiting[bool]:
        """Give `sink` a string, array or object, judged by its quotes and brackets. False if it did not close."""
        if not (yield from self.sees('"', "[", "{")):
            return False
        depth, quoted = 0, False
        while True:
            start = self.at
            self._pass(_IN_STRING if quoted else _OUTSIDE_STRING)
            sink(self.since(start))
            character = self._read(self.at, 1)
            width = 2 if character == "\\" else 1
            if self.at + width > self.length:
                if self.ended:
                    self._give(sink, self.length)
                    return False
                yield
                continue
            if not quoted and (yield from self.sees(*stops)):
                return False
            self._give(sink, self.at + width)
            quoted ^= character == '"'
            depth += (character in "[{") - (character in "]}")
            if not depth and not quoted:
                return True

    def held_json(self, *stops: str) -> Waiting[str | None]:
        """The same, for a caller who may go back. None if it did not close."""
        if self.at < self._held_end:  # inside another that came to nothing: each such try would read it again
            return None
        pieces: list[str] = []
        is_closed = yield from self.json(pieces.append, *stops)
        self._held_end = self.at
        return "".join(pieces) if is_closed else None

    def _read(self, start: int, count: int) -> str:
        self._text.seek(start)
        return self._text.read(count)

    def _pass(self, repeated: re.Pattern[str]) -> int:
        while found := repeated.match(self._read(self.at, _WINDOW)):
            self.at += found.end()
            if found.end() < _WINDOW:
                break
        return self.at

    def _give(self, sink: Sink, end: int) -> None:
        start, self.at = self.at, end
        sink(self.since(start))


@cache
def _marker_or_its_beginning(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Group 1 is a marker. Failing that it matches at the end of the text, from where one may have begun."""
    beginnings = (re.escape(marker[:length]) for marker in markers for length in range(len(marker)))
    return re.compile(f"({'|'.join(map(re.escape, markers))})|(?:{'|'.join(beginnings)})\\Z")
