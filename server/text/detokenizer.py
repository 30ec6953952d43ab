"""Turns a reply's tokens into text as they come, and ends it at a stop string.

It works a token at a time on bytes, so the text cannot depend on how tokens were grouped into steps.
"""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from server.text.stops import StopStrings
from server.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Preamble(Protocol):
    """Follows one reply's text through what comes before its answer. Stop strings do not apply there."""

    def split(self, text: str, last: bool) -> tuple[str, str]:
        """What is now known to come before the answer, and what is known to be in it."""


@dataclass(frozen=True)
class TextOptions:
    stop: tuple[str, ...] = ()
    keep_stop: bool = False  # leave the stop string, or the stop token's text, in the reply
    skip_special_tokens: bool = True
    min_tokens: int = 0  # a stop string that ends within this many tokens is ordinary text
    marker_ids: frozenset[int] = frozenset()  # special tokens that are never skipped, since a parser looks for them
    preamble: Callable[[], Preamble] | None = None

    @cached_property
    def stop_strings(self) -> StopStrings:
        return StopStrings(self.stop)


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int] = ()) -> None:
        self.matched: str | None = None  # the stop string that ended the text
        self.length = 0  # characters decoded so far, held ones included
        self._tokenizer = tokenizer
        self._options = options
        self._hidden_ids = tokenizer.special_ids - options.marker_ids if options.skip_special_tokens else frozenset()
        self._begun = any(id not in self._hidden_ids for id in prompt)
        self._utf8 = _Utf8Decoder(errors="replace")
        self._preamble = options.preamble() if options.preamble and options.stop else None
        self._held = ""  # may yet turn out to begin a stop string; a kept one is never trimmed, so it is out already
        self._state = 0  # of the search for stop strings
        self._tokens = 0

    def push(self, id: int) -> str:
        """The text that this token makes final. Push nothing more once `matched` is set."""
        self._tokens += 1
        if id in self._hidden_ids:
            return ""
        piece = self._tokenizer.token_bytes(id) if self._begun else self._tokenizer.opening_bytes(id)
        self._begun = True
        text = self._utf8.decode(piece)
        self.length += len(text)
        return self._release(text) if self._options.stop else text

    def flush(self) -> str:
        """Whatever was still held when the reply ended. It may turn out to have a stop string."""
        text = self._release("", last=True) if self._preamble and not self.matched else ""
        held = "" if self._options.keep_stop else self._held
        return text if self.matched else text + held + self._utf8.decode(b"", final=True)

    def _release(self, new: str, last: bool = False) -> str:
        before, new = self._preamble.split(new, last) if self._preamble else ("", new)
        text, stops, keep_stop = self._held + new, self._options.stop_strings, self._options.keep_stop
        self._state, match = stops.scan(self._state, new)
        if match and self._tokens > self._options.min_tokens:
            start, self.matched = match
            return before + (new[: start + len(self.matched)] if keep_stop else text[: len(self._held) + start])
        safe = len(text) - stops.length(self._state)
        self._held = text[safe:]
        return before + (new if keep_stop else text[:safe])
