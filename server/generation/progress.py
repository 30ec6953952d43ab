"""How far a stream has got, in a few numbers however many choices it has, and a digest of what it has said. No I/O."""

from zlib import crc32

import msgspec
from xxhash import xxh3_64_intdigest

from server.generation.choice import Choice, Delta
from server.protocol.events import Arguments, Reasoning, Text

MAX_GROUPS = 16  #: Choices of a stream that each go at their own pace

_encode = msgspec.msgpack.Encoder().encode
_KINDS = {Text: b"\xfd", Reasoning: b"\xfe", Arguments: b"\xff"}  # no UTF-8 has these


class Group:
    """Neighbouring choices that are sent in step, so that one number says where all of them are."""

    def __init__(self, index: int, choices: list[Choice]) -> None:
        self.index, self.choices = index, choices
        self.level = 0  # each choice has been sent so many tokens. Its end counts as one more.
        self._ahead = 0  # so many of the first choices are known to have something past that

    def reach(self) -> int:
        """The highest level that all can be sent up to."""
        choices = self.choices
        if len(choices) == 1:
            return choices[0].length + (choices[0].ending is not None)
        while self._ahead < len(choices):
            if (choice := choices[self._ahead]).length <= self.level and not choice.ending:
                return self.level
            self._ahead += 1
        self._ahead = 0
        lengths = [choice.length for choice in choices if not choice.ending]
        return min(lengths) if lengths else max(choice.length for choice in choices) + 1


def groups_of(choices: list[Choice]) -> list[Group]:
    width = -(-len(choices) // MAX_GROUPS)
    return [Group(at // width, choices[at : at + width]) for at in range(0, len(choices), width)]


class Digest:
    """Of tokens, logprobs and events. It depends neither on how they were cut into deltas nor on the choices' order."""

    def __init__(self, count: int) -> None:
        self.value = 0
        self._states = [(index, 0, b"") for index in range(count)]  # its tokens, its events, and the last one's kind

    def add(self, delta: Delta) -> None:
        choice = delta.choice
        tokens, events, kind = self._states[choice.index]
        if delta.start:
            self.value ^= tokens ^ events
        else:
            tokens = xxh3_64_intdigest(_encode(choice.scores), tokens)
        for token in delta.tokens:
            tokens = xxh3_64_intdigest(_encode(token), tokens)
        for event in delta.events:
            before, kind = kind, _KINDS.get(type(event), b"")
            if kind != before:
                events = crc32(kind, events)
            events = crc32(event.text.encode() if kind else _encode(event), events)  # type: ignore[union-attr]
        self._states[choice.index] = tokens, events, kind
        self.value ^= tokens ^ events
