"""Turns arguments in another notation into JSON, as they come."""

import json
import re

import msgspec

from engine.grammar.notation import CONTAINERS, LOOKS, PYTHON_WORDS, Notation
from server.tools.reader import SPACES, Reader, Sink, Waiting
from server.tools.types import Types

_WORD = re.compile(r"[^ \t\r\n,<\]})]*")
_HEX = re.compile("[0-9A-Fa-f]*")
_CONSTANTS = PYTHON_WORDS | {each: each for each in PYTHON_WORDS.values()}
_BEGINNINGS = {  # of each type's look
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    **dict.fromkeys(("integer", "number"), tuple("-0123456789")),
    "array": ("[",),
    "object": ("{",),
}
_PYTHON = Notation(after_key=":")


class ArgumentReader:
    """Each method gives False where the text breaks off or goes wrong, and leaves the reader there."""

    def __init__(self, reader: Reader, sink: Sink, notation: Notation, ends: tuple[str, ...] = ()) -> None:
        """`ends` may follow the last member of a notation that has no closer."""
        self._reader, self._sink, self._notation, self._ends = reader, sink, notation, ends

    def begins(self) -> Waiting[bool]:
        notation = self._notation
        yield from self._reader.run()
        return (yield from self._reader.sees(*([notation.opener] if notation.opener else self._after_member)))

    def object(self, types: Types) -> Waiting[bool]:
        reader, notation, joint = self._reader, self._notation, ""
        yield from reader.take(notation.opener)
        self._sink("{")
        while True:
            yield from reader.take(notation.separator.strip())
            yield from reader.run()
            if (yield from (reader.take(notation.closer) if notation.closer else reader.sees(*self._ends))):
                self._sink("}")
                return True
            if (key := (yield from self._key(notation))) is None:
                yield from self._unfinished_key(joint)
                return False
            self._sink(f"{joint}{key}: ")
            own = (yield from self._stated_types()) if notation.before_string else types.get(json.loads(key), types[""])
            if not own:
                return False
            if not (yield from (self._unquoted(own) if notation.after_value else self.literal())):
                return False
            joint = ", "

    def literal(self) -> Waiting[bool]:
        """A value as JSON, Python or the notation's quotes write it."""
        reader, closers = self._reader, list[str]()
        while True:
            is_first = False
            for opener, closer in ("{}", "[]"):
                if not is_first and (is_first := (yield from reader.take(opener))):
                    self._sink(opener)
                    closers.append(closer)
            if not is_first and not (yield from self._scalar()):
                return False
            while closers:
                has_comma = yield from reader.take(",")
                if not (yield from reader.take(closers[-1])):
                    break
                self._sink(closers.pop())
                is_first = False
            else:
                return True
            if not (is_first or has_comma):
                return False
            self._sink("" if is_first else ", ")
            if closers[-1] == "}":
                if (key := (yield from self._key(self._notation if self._notation.quote else _PYTHON))) is None:
                    return False
                self._sink(f"{key}: ")

    @property
    def _after_member(self) -> tuple[str, ...]:
        return self._notation.before_key, *self._ends

    def _key(self, notation: Notation) -> Waiting[str | None]:
        """As JSON. It takes what is around the key too, or stays put."""
        reader, start, pieces = self._reader, self._reader.at, list[str]()
        if not notation.before_key or (yield from reader.take(notation.before_key)):
            if not (yield from self._string(pieces.append)):
                word = (yield from reader.run(re.compile(notation.key_character + "*"))).strip(SPACES)
                pieces = [_json(word)] if word and not pieces else []
            for part in re.findall(r"\S+?>|\S+", notation.after_key):  # models space its tags as they like
                pieces *= yield from reader.take(part)
        if not pieces:
            reader.at = start
        return "".join(pieces) or None

    def _stated_types(self) -> Waiting[list[str]]:
        """Empty if the member does not say."""
        reader, notation = self._reader, self._notation
        if (yield from reader.skip(notation.before_string)):
            return ["string"]
        if (yield from reader.skip(notation.before_other)):
            return list(LOOKS)
        yield from reader.breaks_off(notation.before_string, notation.before_other)
        return []

    def _unfinished_key(self, joint: str) -> Waiting[None]:
        """Where the text ends before a member's value, its tags are not content."""
        reader, notation, start = self._reader, self._notation, self._reader.at
        if (yield from reader.breaks_off(*self._after_member)):
            return
        if not notation.before_key or (yield from reader.take(notation.before_key)):
            word = yield from reader.run(re.compile(notation.key_character + "*"))
            if (yield from reader.breaks_off(notation.after_key)):
                self._sink(joint + _json(word)[:-1])
                return
        reader.at = start

    def _scalar(self) -> Waiting[bool]:
        yield from self._reader.run()
        if (yield from self._reader.sees(self._notation.quote, '"', "'")):
            return (yield from self._string(self._sink))
        word = yield from self._reader.run(_WORD)
        value = word if re.fullmatch(LOOKS["number"], word) else _CONSTANTS.get(word, "")
        if word and not value and self._notation is not _PYTHON:  # only quotes can be missing; elsewhere [a] is text
            value = _json(word)
        self._sink(value)
        return bool(value)

    def _string(self, sink: Sink) -> Waiting[bool]:
        reader = self._reader
        for quote in (self._notation.quote, '"', "'"):
            if (yield from reader.take(quote)):
                break
        else:
            return False
        sink('"')
        stops = (quote,) if quote == self._notation.quote else (quote, "\\")
        while (yield from reader.until(lambda text: sink(_json(text)[1:-1]), "", *stops)):
            if (yield from reader.skip(quote)):
                sink('"')
                return True
            reader.at += 1
            sink((yield from self._escape()))
        return False

    def _escape(self) -> Waiting[str]:
        """What follows a backslash. As in Python, one that begins no escape stands for itself."""
        reader = self._reader
        for letter in "\\\"/bfnrt'":
            if (yield from reader.skip(letter)):
                return letter if letter == "'" else "\\" + letter
        if (yield from reader.skip("u")):
            digits = yield from reader.run(_HEX)
            return ("\\u" if len(digits) >= 4 else "\\\\u") + digits
        return "\\\\"

    def _unquoted(self, types: list[str]) -> Waiting[bool]:
        """A value that only its types tell from a string. It is held for as long as it may be another."""
        reader, held = self._reader, list[str]()
        yield from reader.skip(self._notation.after_key[len(self._notation.after_key.rstrip()) :])
        start = reader.at
        yield from reader.run()
        beginnings = (each for type in types for each in _BEGINNINGS.get(type, ()))
        is_text = "string" in types and not (yield from reader.sees(*beginnings))
        if not is_text and (yield from reader.sees("[", "{")):  # its strings may hold the end tag
            container = yield from reader.held_json(self._notation.after_value.strip())
            held += [reader.since(start)] if container and _is_json(container) else []
        reader.at = reader.at if held else start
        self._sink('"' * is_text)
        is_whole = yield from self._up_to_end((lambda text: self._sink(_json(text)[1:-1])) if is_text else held.append)
        if is_text:
            self._sink('"' * is_whole)
        else:
            self._sink(_typed("".join(held), types) if is_whole else "".join(held))
        return is_whole

    def _up_to_end(self, sink: Sink) -> Waiting[bool]:
        """Nothing is escaped, so a value's end tag counts only before what can follow it."""
        reader, end = self._reader, self._notation.after_value.rstrip()
        tag = end.lstrip()
        leads = end.removesuffix(tag) + tag[:2], tag[:2]  # so that a tag which breaks off is not given as the value
        while (yield from reader.until(sink, "", *leads)):
            start = reader.at
            if (yield from reader.take(tag)):
                after = reader.at
                yield from reader.run()
                if (yield from reader.sees(*self._after_member)) or (yield from reader.breaks_off(*self._after_member)):
                    return True
                reader.at = after
            elif (yield from self._ends_the_reply()):  # the model left the tag out
                return True
            elif (yield from reader.breaks_off(end, tag)):
                return False
            else:
                yield from reader.take(tag[:2])
            sink(reader.since(start))
        return False

    def _ends_the_reply(self) -> Waiting[bool]:
        """Whether only the call's end is left. It stays put."""
        reader, start, found = self._reader, self._reader.at, True
        for end in filter(None, self._ends):
            found = found and (yield from reader.take(end))
        yield from reader.run()
        found = found and (yield from reader.breaks_off())
        reader.at = start
        return found


def _typed(text: str, types: list[str]) -> str:
    """The JSON of a whole value. What is not of one of the types is a string."""
    bare = text.strip(SPACES)
    looks = ((re.match if each in CONTAINERS else re.fullmatch)(LOOKS[each], bare) for each in types if each in LOOKS)
    if "string" not in types or any(looks):
        if _is_json(bare):
            return bare
        reader, pieces = Reader(), list[str]()
        reader.add(bare, True)
        next(ArgumentReader(reader, pieces.append, _PYTHON).literal(), None)
        if reader.at == reader.length and _is_json(python := "".join(pieces)):
            return python
    return _json(text)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
