"""A reply of forced calls ends where it would repeat one."""

import pytest

from server.protocol.events import Output
from server.text.detokenizer import TextOptions
from server.tools.parser import Expected, ReplyParser
from server.tools.repeats import UntilRepeat
from tests.server.dialects import served_model

PARIS, ROME, PING = ("weather", '{"city": "Paris"}'), ("weather", '{"city": "Paris, <Texas>"}'), ("ping", "{}")


def calls_read(model, calls):
    """The calls that the client gets, and whether the reply was ended."""
    format, tokenizer = model.dialect.calls, model.tokenizer
    inner = [format.head % name + arguments + format.tail for name, arguments in calls]
    joint = format.separator or format.closer + "\n" * bool(format.closer) + format.marker + format.opener
    expected = Expected(calls=format, names=frozenset({"weather", "ping", "pong"}))
    options = TextOptions(marker_ids=frozenset(tokenizer.special_ids_of(expected.markers)))
    detokenizer, text = UntilRepeat(tokenizer, options, [5], expected), ""
    for id in tokenizer.encode(format.marker + format.opener + joint.join(inner) + format.closer):
        text += "" if detokenizer.matched else detokenizer.push(id)
    parser = ReplyParser(expected)
    message = Output.of(parser.feed(text + detokenizer.flush(), True))
    assert parser.calls_are_whole and not message.content
    return [(call.name, call.arguments) for call in message.calls], bool(detokenizer.matched)


@pytest.mark.parametrize("name", ["plain", "llama", "mistral", "mistral named"])
def test_the_first_repeat_ends_the_reply_and_is_left_out(tmp_path, name):
    model, distinct = served_model(tmp_path, name), [PARIS, PING, ROME, ("pong", "{}")]
    assert calls_read(model, distinct) == (distinct, False)
    assert calls_read(model, [PARIS, PARIS, ROME]) == ([PARIS], True)
    assert calls_read(model, [PING, PING]) == ([PING], True)
    assert calls_read(model, [*distinct, ROME, ("ping", '{"a": 1}')]) == (distinct, True)
