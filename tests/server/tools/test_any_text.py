"""Every format's parser, on generated replies."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
from msgspec import structs

from server.protocol.events import CallStarted, Output
from server.text.detokenizer import Detokenizer, TextOptions
from server.tools import parser as parser_module
from server.tools.formats import HARMONY_THINK, KNOWN_CALLS, KNOWN_REASONING
from server.tools.parser import Expected, ReplyParser
from server.tools.preamble import ReasoningPreamble
from server.tools.reader import Reader
from tests.mutations import cut_up, rounds
from tests.server.text.test_stops import Pieces
from tests.server.tools.replies import MARK, NAMES, TYPES, some_reply

each_format = pytest.mark.parametrize("format", KNOWN_CALLS, ids=lambda each: each.name)


def some_case(rng, format):
    reasoning = HARMONY_THINK if format.channels else rng.choice(KNOWN_REASONING)
    damage = rng.choice([0, 0, 1, 3, 30])  # the last leaves little but noise
    opened, separate, constrained = rng.random() < 0.2, rng.random() < 0.8, rng.random() < 0.15
    expected = Expected(reasoning, opened, separate, format, NAMES, constrained, types=TYPES)
    expected = rng.choice([expected] * 8 + [replace(expected, calls=None), replace(expected, reasoning=None)])
    return expected, some_reply(rng, format, reasoning, damage)


def parsed(expected, pieces, cut=False):
    """Its events, with each run of one kind joined, and what else the parser tells."""
    parser, events = ReplyParser(expected), []
    for count, piece in enumerate(pieces, 1):
        for event in parser.feed(piece, count == len(pieces), cut):
            if events and type(event) is type(events[-1]) is not CallStarted:
                events[-1] = structs.replace(event, text=events[-1].text + event.text)
            else:
                events.append(event)
    return events, parser.calls_are_whole, parser.reasoning_end, parser.answer_start


@each_format
@pytest.mark.parametrize("count", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_any_split_gives_the_same_events_and_loses_nothing(format, count):
    seen = Counter()
    for rng in rounds(count, f"{format.sign} {count}"):
        (expected, text), cut = some_case(rng, format), rng.random() < 0.2
        whole = events, are_whole, *_ = parsed(expected, [text], cut)
        assert parsed(expected, cut_up(rng, text), cut) == parsed(expected, [*text, ""], cut) == whole, text
        output = Output.of(events)
        assert repr(output).count(MARK) == text.count(MARK), text
        if not output.calls:
            assert Output.of(parsed(replace(expected, separate=False), [text], cut)[0]).content == text
        if format.notation and are_whole:
            assert all(isinstance(json.loads(call.arguments), dict) for call in output.calls), text
        seen.update(thought=bool(output.reasoning), content=bool(output.content), calls=len(output.calls))
        seen.update(broken=not are_whole)
    assert seen["thought"] and seen["content"] and seen["calls"] and (seen["broken"] or count < 200), seen


class MeteredReader(Reader):
    """Counts its reads, their length past a window's, and how far it moves between them."""

    work = last = 0

    def _read(self, start, count):
        MeteredReader.work += 1 + abs(start - self.last) + (count != 256) * count
        self.last = start
        return super()._read(start, count)


@each_format
def test_repeating_any_part_of_a_reply_takes_linear_work(format, monkeypatch):
    monkeypatch.setattr(parser_module, "Reader", MeteredReader)

    def work(count):
        MeteredReader.work = 0
        parsed(expected, [before, *[piece] * count, after] if is_streamed else [before + piece * count + after])
        return MeteredReader.work

    for rng in rounds(3, format.name):
        expected, text = some_case(rng, format)
        start, length, is_streamed = rng.randint(0, len(text)), rng.choice([1, 3, 20, 60]), rng.random() < 0.5
        before, piece, after = text[:start], text[start : start + length], text[start + length :] * rng.randint(0, 1)
        few = 2 * (2 + 50 // length)  # even, since quotes come in pairs
        assert any(work(4 * count) <= 4.4 * work(count) for count in (few, 16 * few)), (before, piece, after)


def test_a_stop_string_ends_any_reply_at_its_first_place_in_the_answer():
    seen = Counter()
    for rng in rounds(200):
        reasoning, opened = rng.choice(KNOWN_REASONING), rng.random() < 0.2
        text = some_reply(rng, rng.choice(KNOWN_CALLS), reasoning, rng.choice([0, 1, 3]))
        stop = text[rng.randint(0, len(text)) :][: rng.randint(1, 5)] or MARK
        options = TextOptions((stop,), preamble=partial(ReasoningPreamble, reasoning, opened, (stop,)))
        detokenizer, out = Detokenizer(Pieces(pieces := cut_up(rng, text)), options), ""
        for id in range(len(pieces)):
            out += "" if detokenizer.matched else detokenizer.push(id)
        out += "" if detokenizer.matched else detokenizer.flush()
        at = text.find(stop, parsed(Expected(reasoning, opened, separate=False), [text])[-1])
        assert (out, detokenizer.matched) == ((text, None) if at < 0 else (text[:at], stop)), (text, stop)
        seen.update(stopped=at >= 0, passed_over=text.find(stop) != at)
    assert min(seen.values()) > 20, seen
