"""Reasoning, content and calls from a reply's text: right for each format, and the same for any split."""

import pytest

from server.protocol.events import Output
from server.tools.formats import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, MISTRAL_SPACED, MISTRAL_THINK, THINK
from server.tools.parser import Expected, ReplyParser
from tests.server.work import bytes_taken, calls_made

NAMES = frozenset({"f", "get.time"})
FORMATS = [HERMES, LLAMA, MISTRAL, MISTRAL_SPACED, MISTRAL_NAMED]
ARGUMENTS = '{"a": ["}", {"b": "\\"</tool_call>[TOOL_CALLS]\\\\"}], "é": 1}'


def parse(expected, pieces):
    """What a client adds up: the reasoning, the content, and each call's name and arguments."""
    parser, reasoning, content, calls = ReplyParser(expected), "", "", []
    for count, piece in enumerate(pieces, 1):
        delta = Output.of(parser.feed(piece, count == len(pieces)))
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            if call.name is not None:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
    return reasoning, content, calls, parser.calls_are_whole


def read(text, calls=None, **more):
    expected = Expected(calls=calls, names=NAMES, **more)
    assert parse(expected, [*text, ""]) == parse(expected, [text])
    return parse(expected, [text])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (
            HERMES,
            '<tool_call>\n{"name": "f", "arguments": @}\n</tool_call>\n<tool_call>{"name":"get.time"}</tool_call>',
        ),
        (
            HERMES,
            '<tool_call>{"arguments": @, "name": "f"}</tool_call> <tool_call>{"name":"get.time","arguments":"{}"}',
        ),
        (HERMES, '<tool_call>[{"name": "f", "arguments": @}, {"name": "get.time", "arguments": {}}]</tool_call>'),
        (LLAMA, ' {"name": "f", "parameters": @}; {"type": "function", "name": "get.time", "parameters": {}}\n'),
        (LLAMA, '<|python_tag|>{"name": "f", "arguments": @};{"name": "get.time", "parameters": {}}'),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": @, "id": "a1"}, {"name": "get.time", "arguments": {}}]'),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]@[TOOL_CALLS]get.time[CALL_ID]abcdefghi[ARGS]{}"),
    ],
)
def test_parallel_calls_keep_their_arguments_as_written(format, text):
    assert read(text.replace("@", ARGUMENTS), format) == ("", "", [("f", ARGUMENTS), ("get.time", "{}")], True)


@pytest.mark.parametrize("format", FORMATS)
def test_content_around_a_call(format):
    assert read(f"I see. \n{format.written('f', '{}')}\n\nDone. ", format) == (
        "",
        "I see.\nDone. ",
        [("f", "{}")],
        True,
    )


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, 'a <tool_call>\n{"name": "other", "arguments": {}}\n</tool_call> b '),
        (HERMES, "Write <tool_call> first, or <tool_"),
        (HERMES, "<tool_call>{'name': 'f'}</tool_call>"),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": "\\ud800"}</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "f", "argum'),
        (HERMES, '<tool_call>{"arguments": {"a": 1'),
        (LLAMA, '{"name": "f", "age": 31}'),
        (LLAMA, 'Like so: {"name": "f", "parameters": {}}'),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]"),
    ],
)
def test_what_is_no_call_is_content(format, text):
    assert read(text, format) == ("", text, [], True)


def test_a_call_that_goes_wrong_after_it_began_loses_no_text():
    begun = '<tool_call>{"name": "f", "arguments": '
    assert read(begun + '{"a": "b\\', HERMES) == ("", "", [("f", '{"a": "b\\')], False)
    assert read(begun + '{"a": [1}</tool_call>Hi', HERMES) == ("", "Hi", [("f", '{"a": [1}')], False)
    assert read(begun + '{}, "why": "so"}', HERMES) == ("", ', "why": "so"}', [("f", "{}")], True)
    assert read('[TOOL_CALLS][{"name": "f"}, {"name": "g"}]', MISTRAL) == ("", ', {"name": "g"}]', [("f", "{}")], True)


@pytest.mark.parametrize("between", ["", "\n", ", ", "}\n"])
def test_one_tag_may_hold_several_objects(between):
    text = '<tool_call>\n{"name": "f", "arguments": {}}' + between + '{"name": "get.time"}\n</tool_call>'
    assert read(text, HERMES) == ("", "", [("f", "{}"), ("get.time", "{}")], True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_spare_brace_at_the_end_of_a_call_is_dropped(format):
    assert read(format.written("f", "{}}"), format) == ("", "", [("f", "{}")], True)
    assert read(format.written("f", "{}") + "} Hi", format) == ("", "} Hi", [("f", "{}")], True)


def test_constrained_content_that_resembles_a_bare_call_is_content():
    for text in ('{"name": "f"}', '{"name": "f", "parameters": "x"}', '{"name": "f", "arguments": {}}'):
        assert read(text, LLAMA, constrained=True) == ("", text, [], True)
    assert read('{"name": "f", "parameters": {}}', LLAMA, constrained=True) == ("", "", [("f", "{}")], True)


def test_a_marker_inside_constrained_content_is_text():
    call = HERMES.written("f", "{}")
    assert read(f"Say {call}", HERMES, constrained=True) == ("", f"Say {call}", [], True)
    assert read(f"{call}\n{call}", HERMES, constrained=True) == ("", "", [("f", "{}")] * 2, True)


@pytest.mark.parametrize(
    ("text", "opened", "reasoning", "content"),
    [
        ("<think>\nHm.\n\nSo.\n</think>\n\n Yes </think>", False, "Hm.\n\nSo.", " Yes </think>"),
        ("Hm.</think>Yes", True, "Hm.", "Yes"),
        ("\n<think>Hm.</think>Yes", True, "Hm.", "Yes"),
        ("<think>Hm.\n</thi", False, "Hm.\n</thi", ""),
        (" No <think>Hm.</think>", False, "", " No <think>Hm.</think>"),
        ("<thi", False, "", "<thi"),
    ],
)
def test_reasoning(text, opened, reasoning, content):
    assert read(text, reasoning=THINK, opened=opened)[:2] == (reasoning, content)
    assert read(text, reasoning=THINK, opened=opened, separate=False)[:2] == ("", text)


def test_a_call_counts_only_after_the_reasoning():
    call = MISTRAL_NAMED.written("f", "{}")
    assert read(f"[THINK]{call}[/THINK]{call}", MISTRAL, reasoning=MISTRAL_THINK) == (call, "", [("f", "{}")], True)


@pytest.mark.parametrize("format", FORMATS)
def test_calls_count_in_reasoning_that_is_never_closed(format):
    call, mention = format.written("f", ARGUMENTS), f"Use {format.marker} or {format.written('g', '{}')}."
    calls = [("f", ARGUMENTS)] * 2
    assert read(f"<think>{mention}\n{call}\n{call}", format, reasoning=THINK) == (mention, "", calls, True)
    assert read(call * 2, format, reasoning=THINK, opened=True) == ("", "", calls, True)
    assert read(f"<think>So\n{call * 2}", format, reasoning=THINK, separate=False) == ("", "<think>So\n", calls, True)
    assert read(f"<think>{mention}", format, reasoning=THINK) == (mention, "", [], True)


def test_reasoning_that_only_mentions_a_marker_is_not_held():
    parser = ReplyParser(Expected(THINK, opened=True, calls=HERMES, names=NAMES))
    assert Output.of(parser.feed("In <tool_call> tags", False)).reasoning == "In <tool_call> tags"


@pytest.mark.parametrize("between", ["", " ", "\n", "\n\n", ",", ", ", ";\n", "; <|python_tag|>", "\n<|python_tag|>"])
@pytest.mark.parametrize("end", ["", ";"])
def test_llamas_calls_need_no_separator(between, end):
    text = '{"name": "f", "parameters": {}}' + between + '{"name": "get.time", "parameters": {}}' + end
    assert read(text, LLAMA) == ("", "", [("f", "{}"), ("get.time", "{}")], True)


def test_after_one_llama_call_another_may_follow_text():
    text = '{"name": "f", "parameters": {}}\nAnd {"a": 1} then: {"name": "get.time", "parameters": {}}'
    assert read(text, LLAMA) == ("", 'And {"a": 1} then:', [("f", "{}"), ("get.time", "{}")], True)


@pytest.mark.parametrize(
    ("start", "piece"),
    [("a", "a"), ("a", " "), ("<think>a", "\n"), ("<tool_call>", " "), ('<tool_call>{"name":"f","arguments":{"', "a")],
)
def test_a_token_does_not_copy_the_text_before_it(start, piece):
    parser = ReplyParser(Expected(THINK, calls=HERMES, names=NAMES))
    parser.feed(start + piece * 100_000, False)
    assert min(bytes_taken(lambda: parser.feed(piece, False)) for _ in range(3)) < 10_000  # a buffer may have to grow


@pytest.mark.parametrize(
    ("format", "start", "piece"),
    [
        (HERMES, "", '<tool_call>{"arguments":{\\"'),
        (HERMES, "<think>", "<tool_call>{ "),
        (LLAMA, '{"name": "f"} a', '{"parameters":'),
        (MISTRAL, "", '[TOOL_CALLS][{"'),
    ],
)
def test_calls_that_come_to_nothing_take_linear_work(format, start, piece):
    def work(count):
        return calls_made(lambda: parse(Expected(THINK, calls=format, names=NAMES), [start + piece * count]))

    assert work(200) < 2.2 * work(100)


def test_long_runs_and_markers_at_any_distance():
    call = HERMES.written("f", '{"a": "' + "b" * 600 + '"}')
    for length in range(240, 270):
        text = "<think>" + "a" * length + "\n" * 600 + "</think>" + "b" * length + " " * 600 + call
        assert read(text, HERMES, reasoning=THINK) == ("a" * length, "b" * length, [("f", call[39:-14])], True)


def test_text_and_arguments_are_given_as_they_come():
    parser = ReplyParser(Expected(THINK, calls=HERMES, names=NAMES))
    pieces = ["<think>a", "</think>b <", "i> <tool_call>", '{"name": "f", "arguments": {"x', '": 1', "}}"]
    deltas = [Output.of(parser.feed(piece, False)) for piece in pieces]
    news = [each.reasoning + each.content + "".join(call.arguments for call in each.calls) for each in deltas]
    assert news == ["a", "b", " <i>", '{"x', '": 1', "}"]
