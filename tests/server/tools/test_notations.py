"""Replies whose arguments are not JSON, or that come in channels: right as models write them, and for any split."""

import json

import pytest

from server.protocol.events import Output
from server.tools import formats
from server.tools.formats import GEMMA, GLM, GLM_UNSPACED, HARMONY, HARMONY_THINK, MINIMAX, OLMO, QWEN_CODER
from server.tools.parser import Expected, ReplyParser
from server.tools.types import argument_types
from tests.server.tools.test_reply_parser import NAMES, parse, read
from tests.server.work import calls_made

TYPES = {"f": argument_types({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})}
ARGUMENTS = {
    QWEN_CODER: "<parameter=s>\nQ 1\n</parameter>\n<parameter=Q>\n['Q', None]\n</parameter>\n",
    GLM: '<arg_key>s</arg_key>\n<arg_value>Q</arg_value>\n<arg_key>n</arg_key>\n<arg_value>{"Q": 1}</arg_value>\n',
    GLM_UNSPACED: "<arg_key>Q</arg_key><arg_value>Q</arg_value>",
    MINIMAX: '<parameter name="s">Q"</parameter>\n<parameter name="n">Q</parameter>\n',
    GEMMA: '{s:<|"|>Q}<|"|>,Q:[{Q:1},true]}',
    OLMO: """(s='Q\\'', Q=[{"Q": "\\u00e9"}, None])""",
    HARMONY: '{"Q": "Q"}',
}
NEXT, THOUGHT, FINAL = "<|end|><|start|>assistant", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("format", "arguments", "expected"),
    [
        (QWEN_CODER, "<parameter=s>1</parameter> <parameter=n> 1 </parameter>", {"s": "1", "n": 1}),
        (QWEN_CODER, "<parameter=s>\n</function></tool_call> open\n", {"s": "</function></tool_call> open"}),
        (GLM_UNSPACED, "<arg_key>n</arg_key><arg_value>2", {"n": 2}),
        (QWEN_CODER, "<parameter=n>\nmany\n</parameter>", {"n": "many"}),
        (QWEN_CODER, "<parameter=s>\n<a></parameter></a>\n</parameter>", {"s": "<a></parameter></a>"}),
        (QWEN_CODER, "<parameter=x>\n{'a': [True, 'it\\'s',]}\n</parameter>", {"x": {"a": [True, "it's"]}}),
        (
            QWEN_CODER,
            "<parameter=x>\n[a](b)\n</parameter><parameter=y>\n007\n</parameter>",
            {"x": "[a](b)", "y": "007"},
        ),
        (GLM, '<arg_key>x</arg_key><arg_value>["</arg_value><arg_key>"]</arg_value>', {"x": ["</arg_value><arg_key>"]}),
        (GLM, '<arg_key>x</arg_key><arg_value>[5"]</arg_value>', {"x": '[5"]'}),
        (GLM, '<arg_key>s</arg_key><arg_value>"a"</arg_value>', {"s": '"a"'}),
        (GLM_UNSPACED, "\n<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n", {"n": 2}),
        (
            GEMMA,
            '{ s: <|"|>\\n<|"|>, x: {<|"|>a:b<|"|>: None}, y: word}',
            {"s": "\\n", "x": {"a:b": None}, "y": "word"},
        ),
        (OLMO, """(s = 'a"\\d\\u12', n=-1e3,)""", {"s": 'a"\\d\\u12', "n": -1000.0}),
    ],
)
def test_arguments_become_json(format, arguments, expected):
    _, content, ((name, found),), is_whole = read(f"So \n{format.written('f', arguments)}\n", format, types=TYPES)
    assert (content, name, json.loads(found), is_whole) == ("So", "f", expected, True)


def test_a_string_is_given_as_it_comes_and_stays_unfinished_if_it_breaks_off():
    parser = ReplyParser(Expected(calls=QWEN_CODER, names=NAMES, types=TYPES))
    pieces = ["<tool_call>\n<function=f>\n<parameter=n>\n1", "2\n</parameter>\n<parameter=s>\n1", '"\n', "2"]
    news = [Output.of(parser.feed(piece, piece == "2")).calls[0].arguments for piece in pieces]
    assert news == ['{"n": ', '12, "s": "1', '\\"', "\\n2"] and not parser.calls_are_whole


@pytest.mark.parametrize("format", [QWEN_CODER, GLM, GLM_UNSPACED, MINIMAX])
def test_a_call_that_is_cut_off_anywhere_gives_its_arguments_so_far_and_no_tags(format):
    notation, members = format.notation, {"s": "ab", "n": 12, "key": "cd"}
    parts = (f"{notation.before_key}{k}{notation.after_key}{v}{notation.after_value}" for k, v in members.items())
    text = format.written("f", "".join(parts))
    start, end = text.index(notation.before_key) + len(notation.before_key), text.rindex(format.tail or format.closer)
    for at in range(start, end + 3):
        _, content, ((_, arguments),), is_whole = read(text[:at], format, types=TYPES)
        if not text[:at].endswith(("<", "ab\n", "12\n", "cd\n")):  # as likely a part of the value
            assert json.dumps(members).startswith(arguments)
        assert (content, is_whole) == ("", False) and "</" not in arguments


@pytest.mark.parametrize("format", [each for each in ARGUMENTS if each.notation])
def test_what_is_no_call_is_content(format):
    for text in (format.written("g", ARGUMENTS[format]), f"Use {format.marker} f here", format.marker + format.opener):
        assert read(text, format) == ("", text, [], True)


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"$ref": "#/$defs/a~1b"}, ["integer", "number"]),
        ({"allOf": [{"enum": ["1", None]}]}, ["null", "string"]),
        ({"oneOf": [{"const": True}, {"type": "string", "nullable": True}]}, ["boolean", "null", "string"]),
        ({"$ref": "#/properties/x"}, ["array", "boolean", "integer", "null", "number", "object", "string"]),
        ({"type": ["string", {}], "anyOf": 3, "$ref": 4}, ["string"]),
    ],
)
def test_the_types_of_an_argument(schema, types):
    inner = {"properties": {"x": schema}, "$defs": {"a/b": {"type": "number"}}}
    assert argument_types(inner)["x"] == argument_types(inner | {"properties": {}, "anyOf": [inner]})["x"] == types


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get.time <|constrain|>json",
        "<|channel|>commentary to=functions.get.time<|constrain|>json",
        " to=functions.get.time<|channel|>commentary json",
        "<|channel|>analysis to=functions.get.time code",
        "<|channel|> to=functions.get.time <|constrain|>json",
        "<|channel|>commentary<|constrain|>to=functions.get.time",
    ],
)
def test_a_recipient_may_be_anywhere_in_the_header(header):
    call, calls = header + '<|message|>{"a": "<|end|>"}', [("get.time", '{"a": "<|end|>"}')]
    assert read(call, HARMONY, reasoning=HARMONY_THINK) == ("", "", calls, True)
    text = f"{THOUGHT}Hm{NEXT}{THOUGHT}So{NEXT}<|channel|>commentary<|message|>Wait{NEXT}{call}"
    assert read(text, HARMONY, reasoning=HARMONY_THINK) == ("Hm\nSo", "Wait", calls, True)


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content"),
    [
        (HARMONY_THINK, f"{THOUGHT}Hm{NEXT}{FINAL}Yes <|end|> so<|end|>", "Hm", "Yes <|end|> so"),
        (HARMONY_THINK, f"<|channel|>commentary<|message|>Wait{NEXT}{FINAL}Yes", "", "Wait\nYes"),
        (HARMONY_THINK, "No header", "", "No header"),
        (HARMONY_THINK, "<|channel|>final Yes", "", "<|channel|>final Yes"),
        (HARMONY_THINK, HARMONY.written("g", "{}"), "", HARMONY.written("g", "{}")),
        (formats.GEMMA_THINK, "<|channel>thought\nHm\n<channel|>Yes", "Hm", "Yes"),
        (formats.GRANITE_THINK, "<think>Hm</think><response>Yes</response>", "Hm", "Yes"),
        (formats.GRANITE_THINK, "<think>Hm</think><response>a </response> b</response>\n", "Hm", "a </response> b"),
        (formats.GRANITE_THINK, "<response>Yes</response>", "", "<response>Yes</response>"),
        (formats.GRANITE_PROSE, "Here is my thought process:\nHm\n\nHere is my response:\nYes", "Hm", "Yes"),
    ],
)
def test_reasoning(format, text, reasoning, content):
    for calls in (None, HARMONY if format.channels else formats.GRANITE):
        assert read(text, calls, reasoning=format)[:2] == (reasoning, content)
        assert read(text, calls, reasoning=format, separate=False)[:2] == ("", text)


def test_words_in_a_header_are_content():
    text = f"{THOUGHT}Hm{NEXT} Here it is:{FINAL} Yes"
    assert read(text, HARMONY, reasoning=HARMONY_THINK)[:2] == ("Hm", "Here it is: Yes")


def test_a_header_that_is_cut_off_is_not_content():
    parser = ReplyParser(Expected(HARMONY_THINK))
    assert Output.of(parser.feed(f"{THOUGHT}Hm{NEXT}<|channel|>fin", True, cut=True)) == Output("Hm", "", [])
    assert parser.reasoning_end == len(f"{THOUGHT}Hm<|end|>")


@pytest.mark.parametrize(
    ("format", "start", "piece"),
    [
        (HARMONY, "", NEXT),
        (QWEN_CODER, "<function=f><parameter=s>", "</parameter> a"),
        (QWEN_CODER, "<function=f><parameter=s>", "\n</p"),
        (GLM, "", '<tool_call>f<arg_key>x</arg_key><arg_value>{\\"</arg_value></tool_call>'),
        (GEMMA, "", "<|tool_call>call:f{'"),
        (OLMO, "<function_calls>f(a=", "[[[[[[[["),
    ],
)
def test_broken_calls_take_linear_work(format, start, piece):
    def work(count):
        return calls_made(lambda: parse(Expected(calls=format, names=NAMES), [start + piece * count]))

    assert work(200) < 2.2 * work(100)
