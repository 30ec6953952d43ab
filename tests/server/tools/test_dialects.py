"""What each kind of chat template makes of tools, and the grammars that force its calls."""

import json
import random

import jsonschema
import pytest

from engine.errors import LaunchError, RequestError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.errors import GrammarError
from server.protocol.events import Output
from server.routes.chat import ChatRequest
from server.text.authored import joined
from server.tools import formats, history
from server.tools.parser import Expected, ReplyParser
from tests.checkpoints import EOS
from tests.engine.grammar.support import WAIT_SECONDS, allowed
from tests.server.dialects import ID, TEMPLATES, refusing, served_model, tool

ASK = {"role": "user", "content": "Hi"}
SIZE = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}}, "required": ["n"]}
SET = {"type": "object", "properties": {"items": {"type": "array", "uniqueItems": True}}}
TOOLS = [tool("size", SIZE, strict=True), tool("ping", strict=True)]
SCHEMAS = {"size": SIZE, "ping": {"const": {}}}
CALLS = [
    {"id": "call_1", "type": "function", "function": {"name": "size", "arguments": '{"n":3}'}},
    {"id": "call_2", "type": "function", "function": {"name": "ping", "arguments": ""}},
]
HISTORY = [
    ASK,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_1", "content": "big"},
    {"role": "tool", "tool_call_id": "call_2", "content": "pong"},
]


def request(**fields):
    return ChatRequest.model_validate({"messages": [ASK], "tools": TOOLS} | fields)


@pytest.mark.parametrize(
    ("name", "calls", "reasoning", "built_in"),
    [
        ("plain", formats.HERMES, None, True),
        ("unknown", formats.HERMES, None, True),
        ("hermes", formats.HERMES, None, False),
        ("may think", formats.HERMES, formats.THINK, False),
        ("llama", formats.LLAMA, None, False),
        ("mistral", formats.MISTRAL, None, False),
        ("mistral spaced", formats.MISTRAL_SPACED, None, False),
        ("mistral named", formats.MISTRAL_NAMED, formats.MISTRAL_THINK, False),
    ],
)
def test_the_template_chooses_the_parsers_and_takes_any_history(tmp_path, name, calls, reasoning, built_in):
    model = served_model(tmp_path, name)
    assert (model.dialect.calls, model.dialect.reasoning, model.dialect.built_in) == (calls, reasoning, built_in)
    text = request(messages=HISTORY).text(model)
    assert all(part in text for part in (json.dumps(SIZE), '{"n": 3}', "big", "pong"))
    assert '"size"' not in request(tool_choice="none").text(model)


def test_the_flags_take_either_spelling_and_list_what_they_know(tmp_path):
    def dialect(name, **settings):
        return served_model(tmp_path, name, **settings).dialect

    assert dialect("hermes", tool_call_parser="llama3_json").calls == dialect("hermes", tool_call_parser="llama3").calls
    assert dialect("unknown", tool_call_parser="llama3").calls == formats.LLAMA
    assert dialect("plain", tool_call_parser="llama3").calls == formats.HERMES
    assert dialect("mistral named", tool_call_parser="mistral").calls == formats.MISTRAL_NAMED
    for spelling in ("deepseek-r1", "deepseek_r1", "qwen3"):
        assert dialect("plain", reasoning_parser=spelling).reasoning == formats.THINK
    assert dialect("must think", reasoning_parser="none").reasoning is None
    with pytest.raises(LaunchError, match=r"--tool-call-parser must be one of auto, hermes, .*mistral; got 'xml'"):
        dialect("plain", tool_call_parser="xml")
    with pytest.raises(LaunchError, match="--reasoning-parser must be one of auto, qwen3"):
        dialect("plain", reasoning_parser="deep")


def test_the_built_in_template_speaks_through_the_models_own(tmp_path):
    model = served_model(tmp_path, "plain")
    system, rest = request(messages=[{"role": "system", "content": "Be."}, *HISTORY]).text(model).split("<b>", 1)
    assert system.startswith("<turn>system: Be.\n\n") and json.dumps(SIZE) in system
    assert rest == (
        '<turn>user: Hi<b><turn>assistant: <tool_call>\n{"name": "size", "arguments": {"n": 3}}\n</tool_call>\n'
        '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call><b>'
        "<turn>user: <tool_response>\nbig\n</tool_response>\n<tool_response>\npong\n</tool_response><b>"
        "<turn>assistant: "
    )
    model = served_model(tmp_path, refusing("messages[0].role == 'system'") + TEMPLATES["plain"])
    assert request().text(model).startswith("<turn>user: You have these functions")


def test_results_and_the_users_next_words_are_one_turn(tmp_path):
    alternating = "{% for m in messages %}" + refusing("m.role != loop.cycle('user', 'assistant')") + "{% endfor %}"
    model = served_model(tmp_path, alternating + TEMPLATES["plain"])
    text = request(messages=[*HISTORY[:3], ASK, HISTORY[3], ASK]).text(model)
    results = [f"<tool_response>\n{each}\n</tool_response>\nHi" for each in ("big", "pong")]
    assert text.endswith("</tool_call><b><turn>user: " + "\n".join(results) + "<b><turn>assistant: ")


def test_a_second_template_for_tools(tmp_path):
    named = [{"name": "default", "template": TEMPLATES["plain"]}, {"name": "tool_use", "template": TEMPLATES["llama"]}]
    model = served_model(tmp_path, named)
    assert model.dialect.calls == formats.LLAMA and request().text(model).startswith("<a>tools")
    assert request(tools=None).text(model) == "<turn>user: Hi<b><turn>assistant: "


def test_the_prompt_says_where_the_reasoning_stands(tmp_path):
    def state(name, **fields):
        (job,) = request(**fields).prepare(served_model(tmp_path, name), "id", 4096)
        return job.parser.expected.reasoning and ("inside" if job.parser.expected.opened else "before")

    def begun(text):
        return {"messages": [ASK, {"role": "assistant", "content": text}], "continue_final_message": True}

    assert state("must think") == state("may think", **begun("<think>" + "So " * 40)) == "inside"
    assert state("may think") == state("may think", messages=[{"role": "user", "content": "<think>"}]) == "before"
    assert state("may think", reasoning_effort="none") is state("may think", **begun("<think></think>So")) is None
    assert state("hermes", reasoning_effort="none") is None
    for name, effort in (("hermes", "high"), ("must think", "none")):
        with pytest.raises(RequestError, match=r"^reasoning_effort .* not supported"):
            state(name, reasoning_effort=effort)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    compiler = GrammarCompiler(folder, served_model(folder, "plain").config.vocab_size)
    yield compiler
    compiler.close()


class Replies:
    """The replies that one request's grammar allows."""

    def __init__(self, compiler, model, **fields):
        (job,) = request(**fields).prepare(model, "id", 4096)
        self._expected = job.parser.expected if job.parser else Expected()
        self._matcher = lambda: compiler.matcher(job.params.grammar).result(WAIT_SECONDS)
        self._model = model

    def allow(self, text):
        matcher = self._matcher()
        try:
            matcher.advance([*self._model.tokenizer.encode(text), EOS])
        except GrammarError:
            return False
        return True

    def wander(self, rng, likely=(*ID, "{", ";"), ending=""):
        """It keeps trying to spell `ending`, which chance would never do."""
        spelled = []
        matcher, ids, favoured = self._matcher(), [], {EOS, *self._model.tokenizer.encode("".join(likely))}
        while not ids or ids[-1] not in self._model.eos_ids:
            (choices,) = allowed(matcher, vocab=self._model.config.vocab_size)
            markers = [id for id in choices if id in favoured]
            if ending and not spelled and rng.random() < 0.2:
                spelled = self._model.tokenizer.encode(ending)
            spelled = spelled if spelled and spelled[0] in choices else []
            ids.append(
                spelled.pop(0) if spelled else rng.choice(markers if markers and rng.random() < 0.4 else choices)
            )
            matcher.advance(ids[-1:])
        return Output.of(ReplyParser(self._expected).feed(self._model.tokenizer.decode(ids[:-1]), True))


@pytest.mark.parametrize("name", ["plain", "may think", "must think", "llama", "mistral spaced", "mistral named"])
@pytest.mark.slow_except("llama|may think")
def test_every_reply_of_a_grammar_parses_into_valid_calls(tmp_path, compiler, name):
    model, rng = served_model(tmp_path, name), random.Random(0)
    only_size = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("size")]}}
    for fields, names, counts in [
        ({"tool_choice": "required"}, {"size", "ping"}, {1, 2}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"size", "ping"}, {1}),
        ({"tool_choice": {"type": "function", "function": {"name": "ping"}}}, {"ping"}, {1}),
        ({"parallel_tool_calls": False}, {"size", "ping"}, {0, 1}),
        ({"tool_choice": only_size}, {"size"}, {0, 1, 2}),
    ]:
        replies = Replies(compiler, model, **fields)
        messages = [replies.wander(rng) for _ in range(60)]
        calls = [call for message in messages for call in message.calls]
        assert {min(len(message.calls), 2) for message in messages} == counts, fields
        assert {call.name for call in calls} == names
        assert 0 in counts or not any(message.content for message in messages)
        assert any(message.reasoning for message in messages) == bool(model.dialect.reasoning)
        for call in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[call.name]).is_valid(json.loads(call.arguments))


def test_a_response_format_goes_with_reasoning_and_with_tools(tmp_path, compiler):
    model, call = served_model(tmp_path, "may think"), formats.HERMES.written("ping", "{}")
    sized = {"type": "json_schema", "json_schema": {"schema": SIZE}}
    both = Replies(compiler, model, response_format=sized)
    assert all(map(both.allow, ['{"n": 3}', call, '<think>\nHm\n</think>\n\n{"n": 3}', f"<think></think>{call}"]))
    assert not any(map(both.allow, ['{"n": 2}', "Hi", '<think>{"n": 3}', '{"n": 3}' + call]))
    for constraint in ({"regex": "a+"}, {"ebnf": 'root ::= "a"+'}):
        alone = Replies(compiler, served_model(tmp_path, "must think"), tools=None, **constraint)
        assert [alone.allow(text) for text in ("Hm</think>aa", "aa", "Hm</think>b")] == [True, False, False]


@pytest.mark.parametrize("name", ["plain", "llama", "mistral", "mistral named"])
def test_an_unforced_call_is_held_to_its_schema_only_if_that_is_strict(tmp_path, compiler, name):
    model = served_model(tmp_path, name)
    replies = Replies(compiler, model, tools=[tool("a", SIZE), tool("b", SET), tool("c", SIZE, strict=True)])
    thought = "[/THINK]" if model.dialect.reasoning else ""
    texts = [("a", '{"n": 2}'), ("b", "{}"), ("c", '{"n": 3}'), ("c", '{"n": 2}'), ("a", "2"), ("d", "{}")]
    assert [replies.allow(thought + model.dialect.calls.written(*each)) for each in texts] == [True] * 3 + [False] * 3


def test_only_a_strict_schema_is_refused_if_it_cannot_be_enforced(tmp_path, compiler):
    model = served_model(tmp_path, "plain")
    lenient = Replies(compiler, model, tools=[tool("size", SIZE), tool("keep", SET)], tool_choice="required")
    texts = [("keep", '{"items": [1, 1]}'), ("keep", '{"items": 1}'), ("size", '{"n": 4}'), ("size", '{"n": 2}')]
    assert [lenient.allow(formats.HERMES.written(*each)) for each in texts] == [True, False, True, False]
    with pytest.raises(GrammarError, match=r"uniqueItems at tools\[1\].function.parameters#/properties/items"):
        Replies(compiler, model, tools=[tool("size", SIZE), tool("keep", SET, strict=True)]).allow("")


def test_many_results_are_merged_in_order_with_work_linear_in_their_text(monkeypatch):
    def merged(count):
        written.clear()
        results = [{"role": "tool", "content": f"{index:04}"} for index in range(count)]
        return history.as_plain_turns(results, [], True), sum(written)

    def counting(parts):
        written.append(len(text := joined(parts)))
        return text

    written = []
    monkeypatch.setattr(history, "joined", counting)
    (turn,), work = merged(1000)
    assert turn["content"] == "\n".join(f"<tool_response>\n{index:04}\n</tool_response>" for index in range(1000))
    assert len(turn["content"]) <= work < 11 * merged(100)[1]


@pytest.mark.slow
def test_a_forced_call_has_only_the_arguments_that_its_tool_takes_however_many_tools_there_are(tmp_path, compiler):
    def parameters(index):
        lists = {f"list_{index}_{each}": {"type": "array", "items": {"type": "string"}} for each in range(8)}
        return SIZE | {"properties": SIZE["properties"] | lists}

    tools = [tool(f"tool_{index}", parameters(index)) for index in range(1024)]
    replies = Replies(compiler, served_model(tmp_path, "plain"), tools=tools, tool_choice="required", input_ids=[1])
    texts = ['{"n": 3, "list_1023_7": ["a"]}', '{"n": 3, "list_1022_7": ["a"]}', '{"n": 2}']
    assert [replies.allow(formats.HERMES.written("tool_1023", each)) for each in texts] == [True, False, False]
