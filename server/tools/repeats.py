"""Ends a reply of forced calls at the first call that repeats an earlier one, and leaves that call out.

Where a model would go on in prose, the grammar leaves it only another call, and two equal calls tend to breed more.
"""

from collections.abc import Sequence
from typing import Any

from server.protocol.events import Arguments, CallStarted
from server.text.detokenizer import Detokenizer, TextOptions
from server.text.tokenizer import Tokenizer
from server.tools.parser import Expected, ReplyParser


class UntilRepeat(Detokenizer):
    """A repeat is like a stop string: text is held while it may turn out to be one."""

    def __init__(self, tokenizer: Tokenizer, options: TextOptions, prompt: Sequence[int], expected: Expected) -> None:
        super().__init__(tokenizer, options, prompt)
        assert expected.calls
        format = expected.calls
        self._ending = format.tail + format.closer
        if format.notation and not format.notation.closer:  # only the next tag has shown that the arguments end
            self._ending = self._ending.removeprefix(format.tail.strip() or format.closer)
        self._parser = ReplyParser(expected)
        self._calls: dict[str, Any] = {}  # a trie of names and arguments; only a whole call ends in a leaf
        self._node = self._calls
        self._doubtful: list[str] = []  # all since the last piece of arguments that was new

    def push(self, id: int) -> str:
        released: list[str] = []
        for character in super().push(id):
            self._doubtful.append(character)
            is_new = not self._parser.call_count
            for event in self._parser.feed(character, False):
                if type(event) is CallStarted:
                    self._node = self._calls.setdefault(event.name, {})
                elif type(event) is Arguments:
                    for each in event.text:
                        is_new = each not in self._node
                        self._node = self._node.setdefault(each, {})
                    if not is_new and not self._node:
                        self.matched, self._doubtful = "".join(self._doubtful), []
                        return "".join(released) + self._ending
            if is_new:
                released += self._doubtful
                self._doubtful.clear()
        return "".join(released)

    def flush(self) -> str:
        rest = super().flush()
        return "".join(self._doubtful) + rest
