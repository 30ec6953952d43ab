"""Text that knows which of its characters a chat template wrote, so that only those can become control tokens.

A template runs on the real strings, and so writes just what it would in transformers. Any `str` is a client's unless it
is marked, so an operation that loses the marks can never give a client a control token.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

_OWN_RUN = re.compile(b"\1+")


class Authored(str):
    mask = b""  # a byte for each character: 1 if it is the template's own

    def __str__(self) -> str:
        return self  # Jinja calls str() on whatever it writes

    def __getitem__(self, key: Any) -> str:
        mask = mask_of(self)[key]
        return _marked(super().__getitem__(key), mask if isinstance(key, slice) else bytes([mask]))


def own(text: str) -> str:
    return _marked(text, b"\1" * len(text))


def mask_of(text: str) -> bytes:
    return (isinstance(text, Authored) and text.mask) or bytes(len(text))


def is_own(text: str) -> bool:
    return 0 not in mask_of(text)


def joined(parts: Iterable[str]) -> str:
    """Use it for `+` and f-strings, which drop the marks."""
    parts = list(parts)
    return _marked("".join(parts), b"".join(map(mask_of, parts)))


def added(left: str, right: str) -> str:
    """`joined` for two, which is most of a template's work."""
    return _marked(left + right, mask_of(left) + mask_of(right))


def _marked(text: str, mask: bytes) -> str:
    marked = Authored(text)
    marked.mask = mask
    return marked


class Spellings:
    """Finds some tokens in text."""

    def __init__(self, spellings: Iterable[str]) -> None:
        ordered = sorted(set(filter(None, spellings)))
        self.pattern = re.compile(_any_of(ordered) if ordered else "(?!)")

    def has_own(self, text: str) -> bool:
        return any(self._own_in(text))

    def all_own(self, text: str) -> list[str]:
        return [found[0] for found in self._own_in(text)]

    def with_own_renamed(self, name: Callable[[str], str], text: str) -> str:
        """With another name for each token that the template wrote all of, and without marks."""
        parts, end, plain = [], 0, str.__str__(text)
        for found in self._own_in(text):
            parts += [plain[end : found.start()], name(plain[found.start() : found.end()])]
            end = found.end()
        return "".join([*parts, plain[end:]])

    def _own_in(self, text: str) -> Iterator[re.Match[str]]:
        for run in _OWN_RUN.finditer(text.mask if isinstance(text, Authored) else b""):
            yield from self.pattern.finditer(text, *run.span())


def _any_of(spellings: list[str]) -> str:
    """A pattern for the longest of sorted spellings, as a trie: a flat list would try a thousand at each place."""
    groups = groupby(filter(None, spellings), lambda each: each[0])
    branches = [re.escape(first) + _any_of([each[1:] for each in group]) for first, group in groups]
    if len(branches) < 2 and (spellings[0] or not branches):
        return "".join(branches)
    return f"(?:{'|'.join(branches)})" + "?" * (not spellings[0])
