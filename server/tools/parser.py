"""Splits a reply's text into reasoning, content and tool calls, as it comes.

A call is announced once it has a known name and its arguments have begun. Until then its text is held, and it is
content if no call comes of it. From then on it stays a call, whatever its arguments turn out to be.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from server.protocol.events import Arguments, CallStarted, Event, Reasoning, Text
from server.tools.arguments import ArgumentReader
from server.tools.formats import NAME_CHARACTER, CallFormat, Channels, ReasoningFormat
from server.tools.headers import Header, read_header
from server.tools.reader import SPACES, Reader, Sink, Waiting
from server.tools.types import Types, argument_types

_NAME = re.compile(NAME_CHARACTER + "*")
_NEWLINES = re.compile("\n*")
_SPARE_BRACES = re.compile(f"[}}{SPACES}]*")  # models miscount them
_TAG_OR_WORD = re.compile(r"<[^>]+>|[^<\s]+")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


@dataclass(frozen=True)
class Expected:
    """What one request's replies may hold besides content."""

    reasoning: ReasoningFormat | None = None
    opened: bool = False  # the prompt ends inside the reasoning
    separate: bool = True  # false leaves the reasoning in the content
    calls: CallFormat | None = None
    names: frozenset[str] = frozenset()
    constrained: bool = False  # the content has a grammar, so a marker inside it is only text
    eos_ids: tuple[int, ...] = ()  # a reply that ends on none of these was cut short
    types: Mapping[str, Types] = field(default_factory=dict)  # of each function's arguments, if the format needs them

    @property
    def channels(self) -> Channels | None:
        return (self.reasoning and self.reasoning.channels) or (self.calls.channels if self.calls else None)

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for format in (self.reasoning, self.calls) if format for marker in format.markers)


class ReplyParser:
    def __init__(self, expected: Expected, call_id: Callable[[str, int], str] = lambda name, index: str(index)) -> None:
        self.call_count = 0
        self.calls_are_whole = True
        self.reasoning_end: int | None = 0  # its place in the text; None while it goes on
        self.answer_start: int | None = None  # past the newlines after the reasoning; None until it is known
        self.expected = expected
        self._reader = Reader()
        self._is_cut = False
        self._call_id = call_id
        self._events: list[Event] = []
        self._has_content = False
        self._joint = ""  # keeps apart the content on the two sides of a call
        self._steps = self._reply()

    def feed(self, text: str, last: bool, cut: bool = False) -> list[Event]:
        """What this text makes final.

        `cut` says of the last text that the model did not end the reply itself.
        """
        self._reader.add(text, last)
        self._is_cut = cut
        next(self._steps, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Waiting[None]:
        reader, format = self._reader, self.expected.calls
        closer = ""  # of the answer
        if channels := self.expected.channels:
            yield from self._messages(channels)
            format = None if format and format.channels else format
        elif reasoning := self.expected.reasoning:
            yield from self._reasoning(reasoning)
            may_be_tagged = self.reasoning_end and self.expected.separate and not self.expected.constrained
            if may_be_tagged and (yield from reader.take(reasoning.around_answer[0])):
                closer = reasoning.around_answer[1]
        self.answer_start = reader.at if self.answer_start is None else self.answer_start
        if format and format.bare and (yield from self._may_be_bare_call(format)):
            yield from self._section(format, marked=False)
        while format and self.expected.constrained and (yield from self._section(format)):
            pass
        if (format or closer) and not self.expected.constrained:
            yield from self._text_and_calls(format, closer)
        yield from reader.rest(self._say)

    def _text_and_calls(self, format: CallFormat | None, closer: str) -> Waiting[None]:
        reader, markers = self._reader, (format.marker, *format.other_markers) if format else ()
        while True:
            unmarked = format.unmarked if format else ()
            unmarked += ("{",) if format and format.bare and self.call_count else ()  # one call has been marked
            if not (yield from reader.until(self._say, SPACES, *markers, *unmarked, *filter(None, [closer]))):
                return
            start = reader.at
            if (yield from reader.take(closer)):  # an answer may hold the same tag
                end = reader.at
                yield from reader.run()
                if not (yield from reader.sees(*markers)) and not (yield from reader.breaks_off()):
                    reader.at = end
                    self._say(reader.since(start))
            elif not format or (yield from self._section(format)):
                continue
            elif not (unmarked and (yield from self._section(format, marked=False))):
                yield from self._take_any(*markers, *unmarked)
                self._say(reader.since(start))

    def _messages(self, channels: Channels) -> Waiting[None]:
        """It returns early where all the rest is an answer that needs no more taking apart by channel."""
        reader, expected = self._reader, self.expected
        calls = expected.calls if expected.calls and expected.calls.channels else None
        separate, has_thought = bool(expected.reasoning and expected.separate), False
        while not (yield from reader.breaks_off()):
            start, is_open = reader.at, expected.opened and not reader.at
            header = Header(channels.thought) if is_open else (yield from read_header(reader, channels))
            if not header.is_whole:
                self._say(header.stray if separate and self._is_cut else reader.since(start))
                return
            body = reader.at
            if calls and (yield from self._begins_arguments(header.function)):
                self._say(header.stray)
                yield from self._streamed_arguments(header.function, calls)
                yield from reader.take(channels.end)
                yield from reader.run()
                continue
            reader.at, thinks = body, header.channel == channels.thought
            self._say(reader.since(start) if not separate or (header.function and not thinks) else header.stray)
            if thinks:
                self.reasoning_end = None if self.answer_start is None else self.reasoning_end
                self._think("\n" * (separate and has_thought))
                has_thought = True
                if (yield from reader.until(self._think if separate else self._say, "", channels.end)):
                    reader.at += len(channels.end)
                    self.reasoning_end = self.reasoning_end or (reader.at if self.answer_start is None else 0)
                    self._say("" if separate else channels.end)
                continue
            self.answer_start = body if self.answer_start is None else self.answer_start
            if expected.constrained or (not calls and (expected.calls or not separate)):
                return
            yield from self._message_text(channels, separate)

    def _message_text(self, channels: Channels, separate: bool) -> Waiting[None]:
        """The end counts only before another message, since content may spell it."""
        reader = self._reader
        while (yield from reader.until(self._say, "", channels.end)):
            reader.at += len(channels.end)
            is_end = (yield from reader.sees(channels.start)) or reader.at == reader.length
            self._say("" if is_end and separate else channels.end)
            if is_end:
                self._joint = "\n" * (separate and self._has_content)
                return

    def _reasoning(self, format: ReasoningFormat) -> Waiting[None]:
        reader, separate = self._reader, self.expected.separate
        if not (yield from reader.take(format.opener)) and not self.expected.opened:
            return
        self.reasoning_end = None
        if separate:
            yield from reader.run(_NEWLINES)
        else:
            reader.at = 0
        sink, gap = (self._think, "\n") if separate else (self._say, "")
        if self.expected.calls and (yield from self._ends_in_calls(format, self.expected.calls, sink, gap)):
            return
        if (yield from reader.until(sink, gap, format.closer)):
            yield from reader.take(format.closer)
            self.reasoning_end = reader.at
            self._say("" if separate else format.closer)
            newlines = yield from reader.run(_NEWLINES)
            self._say("" if separate else newlines)

    def _ends_in_calls(self, format: ReasoningFormat, calls: CallFormat, sink: Sink, gap: str) -> Waiting[bool]:
        """Take the reasoning and the first calls, if the model ends its reply without having closed the reasoning.

        Until then a call may be only a draft, so the text from there on is held.
        """
        reader, is_unclosed = self._reader, False
        lead = calls.head.partition("%s")[0] if calls.notation or calls.has_tagged_head else ""
        named = calls.name_markers or (calls.notation and not lead)
        openings = ("{", "[", lead, *(self.expected.names if named else ()))
        while (yield from reader.until(sink, gap, format.closer, calls.marker)):
            start = reader.at
            if not (yield from reader.take(calls.marker)):
                return False
            end = reader.at
            yield from reader.run()
            if (yield from reader.sees(*openings)):
                reader.at = start
                is_unclosed = is_unclosed or not ((yield from reader.comes(format.closer)) or self._is_cut)
                if not is_unclosed:
                    return False
                if (yield from self._section(calls)):
                    self.reasoning_end = end - len(calls.marker)
                    return True
            reader.at = end
            sink(reader.since(start))
        return False

    def _may_be_bare_call(self, format: CallFormat) -> Waiting[bool]:
        """Under a grammar a call has one spelling, so JSON that only resembles it is the constrained content."""
        heads = (format.head % name + "{" for name in self.expected.names)
        return not self.expected.constrained or (yield from self._reader.sees(*heads))

    def _section(self, format: CallFormat, marked: bool = True) -> Waiting[bool]:
        """Take a section of calls and the whitespace around it, or stay put."""
        reader, start = self._reader, self._reader.at
        if marked and not (yield from self._take_any(format.marker, *format.other_markers)):
            return False
        listed = marked and not format.notation and (yield from reader.take("["))  # whatever the format says
        call = self._named_call if format.name_markers and not listed else self._object_call
        call = self._notated_call if format.notation else self._tagged_call if format.has_tagged_head else call
        if not (yield from call(format)):
            reader.at = start
            return False
        end = reader.at
        while (yield from self._separator(format, listed)) and (yield from call(format)):
            end = reader.at
        reader.at = end
        yield from reader.run(_SPARE_BRACES)
        closed = listed and (yield from reader.take("]"))
        closed |= yield from reader.take(_separator(format) if format.bare else format.closer.strip("\n]"))
        if not closed and reader.at < reader.length:  # the braces may belong to the text that follows
            reader.at = end
        yield from reader.run()
        self._joint = "\n" * self._has_content
        return True

    def _separator(self, format: CallFormat, listed: bool) -> Waiting[bool]:
        """Whether another call may follow in this section. Only a list of named calls needs a separator."""
        reader = self._reader
        yield from reader.run(_SPARE_BRACES)
        if format.name_markers:
            return (yield from reader.take("," if listed else _separator(format)))
        yield from self._take_any(",", _separator(format))
        return True

    def _take_any(self, *options: str) -> Waiting[bool]:
        for each in options:
            if (yield from self._reader.take(each)):
                return True
        return False

    def _notated_call(self, format: CallFormat) -> Waiting[bool]:
        assert format.notation
        reader, (before, after) = self._reader, map(str.strip, format.head.split("%s"))
        if before and not (yield from reader.take(before)):
            return False
        yield from reader.run()
        name = yield from reader.run(_NAME)
        if name not in self.expected.names or (after and not (yield from reader.take(after))):
            return False
        arguments = ArgumentReader(reader, self._argue, format.notation, (format.tail.strip(), format.closer.strip()))
        if not (yield from arguments.begins()):
            return False
        self._announce(name)
        self.calls_are_whole &= yield from arguments.object(self.expected.types.get(name) or argument_types(None))
        yield from reader.take(format.tail.strip())
        return True

    def _tagged_call(self, format: CallFormat) -> Waiting[bool]:
        reader, (before, after) = self._reader, format.head.split("%s")
        if not (yield from self._take_tags(before)):
            return False
        yield from reader.run()
        name = yield from reader.run(_NAME)
        if format.numbered:
            stem, _, number = name.rpartition(format.numbered[0])
            name, after = stem if number.isdecimal() else name, format.numbered[1]
        if not (yield from self._take_tags(after)) or not (yield from self._streamed_arguments(name, format)):
            return False
        yield from reader.run(_SPARE_BRACES)
        if not (yield from reader.breaks_off(format.tail.lstrip())):
            yield from self._take_tags(format.tail)
        return True

    def _take_tags(self, frame: str) -> Waiting[bool]:
        """Models space a frame as they like, and may leave out the words between its tags."""
        for part in _TAG_OR_WORD.findall(frame):
            if not (yield from self._reader.take(part)) and part.startswith("<"):
                return False
        return True

    def _named_call(self, format: CallFormat) -> Waiting[bool]:
        """name[ARGS]{...}"""
        reader, (before_id, before_arguments) = self._reader, format.name_markers
        yield from reader.run()
        name = yield from reader.run(_NAME)
        if (yield from reader.take(before_id)):
            yield from reader.run(_NAME)
        yield from reader.take(before_arguments)
        return (yield from self._streamed_arguments(name, format))

    def _object_call(self, format: CallFormat) -> Waiting[bool]:
        """{"name": ..., "arguments": {...}}, in any order."""
        reader, name, arguments = self._reader, None, None
        more = yield from reader.take("{")
        while more:
            key = yield from self._string()
            if key not in ("name", *_ARGUMENT_KEYS, *_IDLE_KEYS) or not (yield from reader.take(":")):
                return False
            if key in _ARGUMENT_KEYS and (yield from self._streamed_arguments(name, format)):
                yield from self._close_object()
                return True
            value = yield from (self._held_arguments(format) if key in _ARGUMENT_KEYS else self._string())
            if value is None:
                return False
            name = value if key == "name" else name
            arguments = value if key in _ARGUMENT_KEYS else arguments
            more = yield from reader.take(",")
        if name not in self.expected.names or not (yield from reader.take("}")):
            return False
        self._announce(name)
        self._argue(arguments or "{}")
        return True

    def _begins_arguments(self, name: str | None) -> Waiting[bool]:
        yield from self._reader.run()
        return name in self.expected.names and (yield from self._reader.sees("{"))

    def _streamed_arguments(self, name: str | None, format: CallFormat) -> Waiting[bool]:
        if not (yield from self._begins_arguments(name)) or name is None:
            return False
        self._announce(name)
        self.calls_are_whole &= yield from self._reader.json(self._argue, *format.markers)
        return True

    def _held_arguments(self, format: CallFormat) -> Waiting[str | None]:
        """Arguments that come before the name, or that were written as a string."""
        reader = self._reader
        if not (yield from reader.sees("{")):
            return (yield from self._string())
        return (yield from reader.held_json(*format.markers))

    def _close_object(self) -> Waiting[None]:
        """Whatever else follows the arguments is left to be content."""
        reader, end = self._reader, self._reader.at
        while (
            (yield from reader.take(","))
            and (yield from self._string()) in _IDLE_KEYS
            and (yield from reader.take(":"))
            and (yield from self._string()) is not None
        ):
            end = reader.at
        reader.at = end
        yield from reader.take("}")

    def _string(self) -> Waiting[str | None]:
        pieces: list[str] = []
        yield from self._reader.run()
        if not (yield from self._reader.sees('"')) or not (yield from self._reader.json(pieces.append)):
            return None
        try:
            return msgspec.json.decode("".join(pieces))
        except msgspec.DecodeError:
            return None

    def _think(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(self._joint + text))
            self._has_content, self._joint = True, ""

    def _announce(self, name: str) -> None:
        self._events.append(CallStarted(self.call_count, self._call_id(name, self.call_count), name))
        self.call_count += 1

    def _argue(self, text: str) -> None:
        if text:
            self._events.append(Arguments(self.call_count - 1, text))


def _separator(format: CallFormat) -> str:
    return (format.separator or "").strip()
