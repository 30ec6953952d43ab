"""Each family's own format: found from its template, read back from it, and enforced by a grammar."""

import json
import random
import re
from itertools import pairwise
from typing import Literal

import jsonschema
import pydantic
import pytest

from engine.errors import RequestError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError
from engine.settings import ModelSettings
from server.model import ServedModel
from server.protocol.events import Output
from server.text.detokenizer import Detokenizer
from server.tools import formats
from server.tools.parser import ReplyParser
from tests.checkpoints import EOS
from tests.engine.grammar.schemas import generated_schemas
from tests.server.dialects import refusing, served_model, tool
from tests.server.tools.families import FAMILIES, SPECIAL, family_model
from tests.server.tools.test_dialects import ASK, SIZE, Replies, request

FORMATS = {
    "qwen coder": (formats.QWEN_CODER, None),
    "glm": (formats.GLM, formats.GLM_THINK),
    "glm unspaced": (formats.GLM_UNSPACED, None),
    "minimax": (formats.MINIMAX, formats.THINK),
    "olmo": (formats.OLMO, None),
    "gemma": (formats.GEMMA, formats.GEMMA_THINK),
    "harmony": (formats.HARMONY, formats.HARMONY_THINK),
    "granite": (formats.GRANITE, formats.GRANITE_THINK),
    "granite prose": (formats.GRANITE, formats.GRANITE_PROSE),
    "smollm": (formats.HERMES, None),
    "phi": (formats.PHI, None),
    "phi prompted": (formats.PHI_PROMPTED, None),
    "nemotron": (formats.NEMOTRON, None),
    "deepseek v3": (formats.DEEPSEEK_V3, None),
    "deepseek r1": (formats.DEEPSEEK_V3, None),
    "deepseek v3.1": (formats.DEEPSEEK_V31, None),
    "deepseek v3.2": (formats.DEEPSEEK_V32, formats.THINK),
    "kimi": (formats.KIMI, None),
}
NOTATED = [name for name, (calls, _) in FORMATS.items() if calls.notation]
TEXT = {"type": "string"}
MEMBERS = {  # a schema and a value, in alphabetical order
    "digits": (TEXT, "12"),
    "either": ({"type": ["integer", "string"]}, 12),
    "empty": (TEXT, ""),
    "flag": ({"type": "boolean"}, True),
    "json": ({"$ref": "#/$defs/text"}, '{"a": null}'),
    "level": ({"enum": ["1", "2"]}, "2"),
    "lines": (TEXT, '\n two\n"lines" <i> é\\n \n'),
    "long": ({"type": ["string", "array"], "maxLength": 9000}, "<i></i>"),
    "maybe": ({"anyOf": [TEXT, {"type": "null"}]}, None),
    "maybe not": ({"anyOf": [TEXT, {"type": "null"}]}, "null and void"),
    "nested": ({"type": ["array", "string"]}, [{"a": [1.5, False], "b": "}\n"}, [], {}]),
    "ratio": ({"type": "number"}, -0.5),
    "tags": ({"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True}, ["y", "x"]),
    "untyped": ({}, 7),
}
SCHEMA = {"properties": {name: schema for name, (schema, _) in MEMBERS.items()}, "$defs": {"text": TEXT}}
ARGUMENTS = {name: value for name, (_, value) in MEMBERS.items()}
TOOLS = [tool("get", SCHEMA, strict=True), tool("get.time", strict=True)]
HEADER = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>"
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def history(*calls, result="Result", **words):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    calling = {"role": "assistant", "tool_calls": [{"id": f"c{at}", "function": it} for at, it in enumerate(functions)]}
    results = [{"role": "tool", "tool_call_id": f"c{at}", "content": f"{result}{at}"} for at in range(len(calls))]
    return [ASK, calling | words, *results]


def reply_of(model, *calls):
    """These calls as the template writes them, which is how the model has learned to."""
    format, text = model.dialect.calls, request(messages=history(*calls), tools=TOOLS).text(model)
    text = text[text.index("Hi") : text.index("Result")]
    if format.channels:
        return HEADER % calls[0][0] + re.search("json<.message.>(.*)<.call.>", text)[1]
    thought = "</think>" * request().text(model).endswith("<think>\n")
    return thought + text[text.index(format.marker) : text.rindex(format.closer) + len(format.closer)]


def served(model, text, **fields):
    """What the client gets if the model writes this, a token at a time, and whether the calls are whole."""
    (req,) = request(**{"tools": TOOLS} | fields).prepare(model, "id", 8192)
    detokenizer, events = req.detokenizer or Detokenizer(model.tokenizer, req.text, req.prompt), []
    for id in model.tokenizer.encode(text):
        events += [] if detokenizer.matched else req.parser.feed(detokenizer.push(id), False)
    output = Output.of(events + req.parser.feed(detokenizer.flush(), True))
    assert req.parser.calls_are_whole
    return output.reasoning, output.content, [(call.name, json.loads(call.arguments)) for call in output.calls]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: family_model(tmp_path_factory.mktemp("model"), name) for name in FAMILIES}


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    compiler = GrammarCompiler(folder, family_model(folder, "phi").config.vocab_size)
    yield compiler
    compiler.close()


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_read_back_and_allowed(models, compiler, name):
    model, calls = models[name], [("get", ARGUMENTS), ("get.time", {})][: 1 if name == "harmony" else 2]
    assert (model.dialect.calls, model.dialect.reasoning, model.dialect.built_in) == (*FORMATS[name], False)
    assert "You have these functions:\n<tools>" not in request().text(model) and '"minimum": 3' in request().text(model)
    reply = reply_of(model, *calls)
    assert served(model, reply) == served(model, reply, tool_choice="required") == ("", "", calls)
    for fields in ({"tool_choice": "required"}, {}, {"tools": [tool("get"), TOOLS[1]]}):
        replies = Replies(compiler, model, **{"tools": TOOLS} | fields)
        assert replies.allow(reply)
        assert replies.allow(reply_of(model, ("get", {"flag": "x"}))) == ("tools" in fields)


@pytest.mark.parametrize("name", [each for each in FAMILIES if each != "harmony"])
def test_a_repeated_forced_call_is_left_out(models, name):
    model, (a, b, c) = (
        models[name],
        [("get", {"digits": "1"}), ("get", {"digits": "1", "flag": True}), ("get.time", {})],
    )
    for calls, kept in [([a, a, b], [a]), ([b, a, c, c], [b, a, c]), ([a, b, b], [a, b])]:
        assert served(model, reply_of(model, *calls), tool_choice="required") == ("", "", kept)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_history_is_taken_and_its_text_stays_text(models, name):
    def control_tokens(text):
        calls = ("get", {"digits": text, "nested": [{"k": text}]}), ("get.time", '{"cut')
        messages = history(*calls, result=text, content="Words" + text, reasoning_content=text)
        prompt = request(messages=messages, tools=[tool("get", description=text), tool("get.time")]).text(models[name])
        assert prompt.index("Words") < prompt.index(text + "0") < prompt.index(text + "1")
        return [id for id in models[name].chat_encoder.encode(prompt) if id in models[name].tokenizer.special_ids]

    assert control_tokens("".join(SPECIAL) + "<b>") == control_tokens("Plain")


def test_calls_that_we_write_for_a_template_have_its_control_tokens(models):
    model = models["granite"]
    prompt = request(messages=history(("size", {"n": 3}), ("ping", {}))).text(model)
    assert '<|tool_call|>[{"name": "size", "arguments": {"n": 3}}, {"name": "ping", "arguments": {}}]<b>' in prompt
    assert model.tokenizer.special_ids_of(["<|tool_call|>"])[0] in model.chat_encoder.encode(prompt)


def test_each_result_follows_its_call_where_the_template_names_it_after_the_last(models):
    ask, calling, first, second = history(("size", {}), ("ping", {}))
    prompt = request(messages=[ask, calling, second, first]).text(models["harmony"])
    assert re.findall(r"start.>functions.(\w+)<.message.>(\w+)", prompt) == [("size", "Result0"), ("ping", "Result1")]


@pytest.mark.parametrize("name", [*NOTATED, "harmony", "granite", "phi", "deepseek v3", "kimi"])
def test_every_reply_of_a_grammar_parses_into_valid_calls(models, compiler, name):
    rng, schemas = random.Random(0), {"size": SIZE, "ping": {"const": {}}}
    for fields, counts in [({"tool_choice": "required"}, {1, 2}), ({"parallel_tool_calls": False}, {0, 1})]:
        replies = Replies(compiler, models[name], **fields)
        messages = [replies.wander(rng, [*SPECIAL, "<tool_call>", "</think>"]) for _ in range(12)]
        assert {min(len(message.calls), 2) for message in messages} <= counts
        assert 0 in counts or not any(message.content for message in messages)
        for call in (call for message in messages for call in message.calls):
            assert jsonschema.Draft202012Validator(schemas[call.name]).is_valid(json.loads(call.arguments))


@pytest.mark.parametrize("name", ["glm unspaced", "gemma", "olmo", "deepseek v3.2"])
@pytest.mark.slow_except("glm|gemma")
def test_strict_arguments_match_any_schema(models, compiler, name):
    rng, named = random.Random(0), {"type": "function", "function": {"name": "f"}}
    ending = formats.DEEPSEEK_V32.notation.after_value * (name == "deepseek v3.2")  # the others' are one token
    for inner in generated_schemas(30):
        schema = {"$defs": inner.pop("$defs", {}), "properties": {"v": inner}, "required": ["v"]}
        replies = Replies(compiler, models[name], tools=[tool("f", schema, strict=True)], tool_choice=named)
        try:
            (call,) = replies.wander(rng, [*SPECIAL, *'"]}),:x'], ending).calls
        except GrammarError as error:
            assert name == "gemma" and "allows no value" in str(error)  # a required key that it has no way to write
            continue
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(call.arguments)), (schema, call)


def test_an_unquoted_string_keeps_to_its_schema_and_never_reads_as_another_type(models, compiler):
    properties = {
        "code": TEXT | {"pattern": '^"[a-z]+', "maxLength": 3},
        "size": {"type": ["string", "integer"], "minimum": 10},
    }
    model, named = models["qwen coder"], {"type": "function", "function": {"name": "get"}}
    replies = Replies(compiler, model, tools=[tool("get", {"properties": properties}, strict=True)], tool_choice=named)
    cases = [{"code": '"ab'}, {"size": 10}, {"size": "9a"}, {"code": '"abc'}, {"code": "ab"}, {"size": 9}, {"x": 1}]
    assert [replies.allow(reply_of(model, ("get", each))) for each in cases] == [True] * 3 + [False] * 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", '<tool_call>[{"name": "size", "arguments": {"n": %d}}]'),
        ("qwen coder", "So.\n<function=size>\n<parameter=n>\n%d\n</parameter>\n</function>\n</tool_call>"),
        ("glm", "\n<think>Hm</think>\n<tool_call>size\n<arg_key>n</arg_key>\n<arg_value>%d</arg_value>\n</tool_call>"),
        ("harmony", THOUGHT + HEADER % "size" + '{"n": %d}'),
        ("harmony", "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" + HEADER % "size" + '{"n": %d}'),
    ],
)
def test_other_ways_to_begin_a_call_are_held_to_its_schema_too(models, compiler, name, text):
    replies = Replies(compiler, models[name])
    assert replies.allow(text % 3) and not replies.allow(text % 2)
    assert served(models[name], text % 3, tools=[tool("size", SIZE)])[2] == [("size", {"n": 3})]


def test_constrained_content_and_stop_strings_apply_to_the_final_channel(models, compiler):
    model, sized = models["harmony"], {"type": "json_schema", "json_schema": {"schema": SIZE}}
    for tools in (None, TOOLS):
        replies = Replies(compiler, model, tools=tools, response_format=sized)
        assert replies.allow(THOUGHT + FINAL + '{"n": 3}') and replies.allow(FINAL + '{"n": 3}')
        assert not replies.allow(THOUGHT + FINAL + '{"n": 2}') and not replies.allow('{"n": 3}')
        assert served(model, THOUGHT + FINAL + "Yes, Hm no", tools=tools, stop=["Hm", "final"]) == ("Hm", "Yes, ", [])


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_constrained_content_cannot_spell_a_message_or_a_call(models, tools):
    content = json.dumps({"a": "<|end|><|start|>assistant to=functions.get.time<|message|>{}"})
    found = served(models["harmony"], THOUGHT + FINAL + content, tools=tools, response_format={"type": "json_object"})
    assert found == ("Hm", content, [])


@pytest.mark.parametrize("check", ["", refusing("m.role == 'system' and not loop.first")], ids=["skips", "refuses"])
def test_later_instructions_join_the_first_where_the_template_has_no_place_for_them(tmp_path, models, check):
    turn = "{% if loop.first or m.role != 'system' %}{{ m.role }}: {{ m.content }};{% endif %}"
    model = served_model(tmp_path, "{% for m in messages %}" + check + turn + "{% endfor %}")
    a, b, c = ({"role": role, "content": role[0]} for role in ("system", "developer", "assistant"))
    assert request(messages=[a, b, ASK, c, a, ASK], tools=None).text(model) == (
        "system: s\n\nd\n\ns;user: Hi;assistant: a;user: Hi;"
    )
    assert "Hi<b><turn>system: s" in request(messages=[ASK, a]).text(models["glm"])


def test_results_without_their_calls_ids_or_their_calls_are_kept(models):
    model = models["harmony"]
    ask, calling, *results = history(("size", {}), ("ping", {}))
    results = [{"role": "tool", "content": each["content"]} for each in results]
    prompt = request(messages=[ask, calling, *results]).text(model)
    assert re.findall(r"start.>functions.(\w+)<.message.>(\w+)", prompt) == [("size", "Result0"), ("ping", "Result1")]
    assert "user<|message|><tool_response>\nResult0" in request(messages=[ask, results[0]]).text(model)


def test_words_before_each_call_of_a_turn_stay_before_it(models):
    _, *step = history(("ping", {}), content="Words")
    assert request(messages=[ASK, *step, *step]).text(models["gemma"]).count("Words<channel|><|tool_call>") == 2


def test_a_template_that_reads_only_properties_is_shown_what_they_refer_to(tmp_path, models):
    class Node(pydantic.BaseModel):
        size: Literal[1, 2] = 1
        children: list["Node"] | None

    class Tree(pydantic.BaseModel):
        root: Node

    def shown(schema):
        return json.loads(request(tools=[tool("f", schema)]).text(model).partition("<|start|>")[0])

    source = FAMILIES["harmony"].replace("t.function.parameters", "t.function.parameters.properties")
    model = served_model(tmp_path, source.replace("{{- reasoning_effort }}", ""), SPECIAL)
    schema = Tree.model_json_schema()
    assert shown(schema)["root"]["properties"] == {
        "size": {"default": "1", "enum": [1, 2], "title": "Size", "type": "integer"},
        "children": {"items": {"$ref": "#/$defs/Node"}, "type": "array", "title": "Children", "nullable": True},
    }
    assert json.dumps(schema) in request(tools=[tool("f", schema)]).text(models["glm"])
    doubling = {str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"}} for at in range(30)}
    schema = doubling["0"] | {"$defs": doubling}
    assert len(json.dumps(shown(schema))) < 20 * len(json.dumps(schema))


def test_stop_strings_apply_inside_an_answers_tags(models):
    text = "<think>Hm</think><response>Yes, Hm</response>"
    assert served(models["granite"], text, stop=["Hm"]) == ("Hm", "Yes, ", [])
    assert served(models["granite"], text, stop=["No"]) == ("Hm", "Yes, Hm", [])


def test_the_effort_reaches_the_template_if_the_model_can_follow_it(models):
    assert "high<|start|>user" in request(reasoning_effort="high").text(models["harmony"])
    with pytest.raises(RequestError, match="'none' is not supported: this model knows low, medium, high"):
        request(reasoning_effort="none").text(models["harmony"])
    prompts = [request(reasoning_effort=each).text(models["granite"]) for each in ("low", "none")]
    assert ["<think>" in each for each in prompts] == [True, False]


@pytest.mark.parametrize(("name", "token"), [("harmony", "<|call|>"), ("gemma", "<|tool_response>")])
def test_a_reply_ends_at_the_token_that_follows_its_calls(models, name, token):
    assert models[name].eos_ids == (EOS, *models[name].tokenizer.special_ids_of([token]))
    assert models["glm"].eos_ids == (EOS,)


@pytest.mark.parametrize(
    ("name", "calls", "reasoning"),
    [
        ("harmony", "gpt-oss", "gpt-oss"),
        ("harmony", "openai", "openai_gptoss"),
        ("glm", "glm47", "glm45"),
        ("minimax", "minimax-m2", "minimax-append-think"),
        ("qwen coder", "qwen3_xml", "none"),
        ("gemma", "gemma4", "gemma4"),
        ("granite", "granite", "granite"),
        ("phi prompted", "phi4_mini_json", None),
        ("deepseek v3.1", "deepseekv31", None),
        ("deepseek v3.2", "deepseek_v32", "deepseek-v3"),
        ("kimi", "kimi_k2", "none"),
    ],
)
def test_the_flags_take_the_names_of_vllm_and_sglang(tmp_path, name, calls, reasoning):
    dialect = family_model(tmp_path, name, tool_call_parser=calls, reasoning_parser=reasoning).dialect
    assert (dialect.calls, dialect.reasoning, dialect.built_in) == (*FORMATS[name], False)


def test_a_template_draws_nothing_at_random(tmp_path):
    model = served_model(tmp_path, "{{ range(1000) | random }} {{ lipsum is defined }} {{ messages[0].content }}")
    assert request(tools=None).text(model) == "0 False Hi"


def test_calls_are_numbered_through_the_chat_whatever_ids_the_client_kept(models):
    ask, calling, first, second = history(("size", {}), ("ping", {}))
    unnamed = {"role": "assistant", "tool_calls": [{"function": {"name": "size"}}] * 2}
    messages = [ask, calling, second, first, unnamed, *[{"role": "tool", "content": "Result"}] * 2]
    ids = re.findall(r"functions.(\w+:\d)", request(messages=messages).text(models["kimi"]))
    assert ids == ["size:0", "ping:1", "ping:1", "size:0", "size:2", "size:3", "size:2", "size:3"]
    (req,) = request(messages=messages, tools=[tool("a:1"), tool("ping")]).prepare(models["kimi"], "id", 8192)
    reply = formats.KIMI.frame(2).replace("functions.", "", 1) % ("a:1", "{}", "ping", "{}")
    calls = Output.of(req.parser.feed(reply, True)).calls
    assert [(each.id, each.name) for each in calls] == [("functions.a:1:4", "a:1"), ("functions.ping:5", "ping")]


@pytest.mark.parametrize("name", ["deepseek v3", "deepseek r1", "deepseek v3.1"])
def test_every_round_of_calls_is_written_as_the_model_wrote_it(models, name):
    _, *step = history(("size", {"n": 3}))
    call = models[name].dialect.calls.written("size", '{"n": 3}')
    assert request(messages=[ASK, *step * 3]).text(models[name]).count(call) == 3


def test_a_model_without_the_tokens_of_its_templates_calls_keeps_the_built_in_format(tmp_path):
    """As the models that were distilled from R1."""
    assert served_model(tmp_path, FAMILIES["deepseek r1"]).dialect.built_in


@pytest.mark.parametrize("name", ["deepseek v3.1", "deepseek v3.2", "kimi"])
def test_reserved_tokens_stay_text_even_if_they_are_not_special(tmp_path, name):
    reserved = FORMATS[name][0].reserved
    served_model(tmp_path, FAMILIES[name], reserved)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] &= token["content"] not in reserved
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = ServedModel(ModelSettings(), tmp_path)
    ids = set(map(model.tokenizer.backend.token_to_id, reserved))

    def count(text):
        prompt = request(messages=history(("ping", {}), result=text), tools=[tool("ping", description=text)])
        return sum(id in ids for id in model.chat_encoder.encode(prompt.text(model)))

    assert ids.isdisjoint(model.tokenizer.special_ids) and count("".join(reserved)) == count("Plain") > 0


def test_a_checkpoint_without_a_template_keeps_the_reasoning_of_its_current_turn(models):
    _, *step = history(("size", {"n": 3, "unit": "3"}), reasoning_content="Hm")
    messages = [
        {"role": "developer", "content": "Be."},
        ASK,
        {"role": "assistant", "content": "Yes", "reasoning": "Old"},
    ]
    chat = request(messages=[*messages, ASK, *step], tools=None, reasoning_effort="high")
    assert chat.text(models["deepseek v3.2"]).replace("｜DSML｜", "") == (
        "<｜begin▁of▁sentence｜>Be.<｜User｜>Hi<｜Assistant｜></think>Yes<｜end▁of▁sentence｜>"
        '<｜User｜>Hi<｜Assistant｜><think>Hm</think>\n\n<function_calls>\n<invoke name="size">\n'
        '<parameter name="n" string="false">3</parameter>\n<parameter name="unit" string="true">3</parameter>\n'
        "</invoke>\n</function_calls><｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>Result0</result>\n</function_results>\n\n<think>"
    )
    assert request(tools=None).text(models["deepseek v3.2"]).endswith("<｜User｜>Hi<｜Assistant｜></think>")


def test_a_switch_that_the_template_only_names_cannot_turn_reasoning_off(tmp_path):
    model = served_model(tmp_path, "{% set ns = namespace(enable_thinking=true) %}{{ messages[0].content }}<think>")
    with pytest.raises(RequestError, match="cannot turn reasoning off"):
        request(reasoning_effort="none").text(model)


@pytest.mark.parametrize("name", ["nemotron", "deepseek v3", "deepseek v3.1", "deepseek v3.2", "kimi"])
def test_a_reply_that_is_cut_anywhere_reads_the_same_however_it_is_split(models, name):
    (req,) = request(tools=TOOLS).prepare(models[name], "id", 8192)
    reply = "So.\n\n" + reply_of(models[name], ("get", {"digits": "1", "flag": True}), ("get.time", {}))
    for text in (reply[:end] for end in range(len(reply) + 1)):
        whole, split = ReplyParser(req.parser.expected), ReplyParser(req.parser.expected)
        events = [event for character in text for event in split.feed(character, False)] + split.feed("", True)
        assert Output.of(events) == (output := Output.of(whole.feed(text, True)))
    assert (output.content, len(output.calls)) == ("So.", 2)


@pytest.mark.slow_except("glm$|harmony")
@pytest.mark.parametrize("name", FAMILIES)
def test_the_events_of_a_piece_do_not_depend_on_how_the_text_before_it_was_cut(models, name):
    """Or a stream could not be resumed from an event in the middle of them."""
    model, rng = models[name], random.Random(0)
    (req,) = request(tools=TOOLS).prepare(model, "id", 8192)
    thinking, calls = model.dialect.reasoning, reply_of(model, ("get", ARGUMENTS), ("get.time", {}))
    thought = THOUGHT if name == "harmony" else f"{thinking.opener}\nHm \n\n{thinking.closer}\n" if thinking else ""
    for text in calls, f"{thought}So  \n{calls} \n and < so", thought + calls[:-20]:
        in_pieces = ReplyParser(req.parser.expected)
        cuts = [0, *sorted(rng.sample(range(1, len(text)), 40)), len(text)]
        for start, end in pairwise(cuts):
            (at_once := ReplyParser(req.parser.expected)).feed(text[:start], False)
            assert at_once.feed(text[start:end], end == len(text)) == in_pieces.feed(text[start:end], end == len(text))
