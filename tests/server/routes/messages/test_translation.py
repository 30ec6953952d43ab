"""A Messages request makes the prompt that Chat's would, and a reply's events add up to its message."""

import asyncio
import json
import re

import pytest

from engine.errors import RequestError
from server.generation.conversation import UNSEEN_RESULT
from server.routes import stream
from server.routes.chat import ChatRequest
from server.routes.messages.format import MessagesFormat
from server.tools.formats import HERMES
from tests.server.dialects import TEMPLATES, refusing, served_model, template
from tests.server.routes.messages import claude_code
from tests.server.routes.messages.claude_code import text
from tests.server.routes.messages.replies import ASK, CALL, TOOL, built, replied, request
from tests.server.scripted import emit, respond, scripted_service

SHOWS_THINKING = TEMPLATES["may think"].replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
)
ONLY_FIRST_SYSTEM = template(
    "<tool_call>\n{{ f | tojson }}\n</tool_call>", check=refusing("m.role == 'system' and not loop.first")
)
HOISTS_SYSTEM = "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join }}" + TEMPLATES[
    "hermes"
].replace("in messages", "in messages if m.role != 'system'")
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return served_model(tmp_path_factory.mktemp("model"), SHOWS_THINKING)


def prepared(model, /, **fields):
    (req,) = request(**fields).prepare(model, "id", 4096)
    return req


def prompt(model, /, **fields):
    return model.tokenizer.decode(prepared(model, **fields).prompt)


def saying(role, *blocks):
    return {"role": role, "content": list(blocks)}


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {"a": id}}


@pytest.mark.parametrize("name", [SHOWS_THINKING, "plain", "llama", "mistral"], ids=lambda name: name[:7])
@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({}, {}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "tool", "name": "f"}}, {"tool_choice": {"function": {"name": "f"}}}),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, {"parallel_tool_calls": False}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"output_config": {"format": SCHEMA}}, {"response_format": {"type": "json_object"}}),
        ({"output_format": SCHEMA}, {"response_format": {"type": "json_object"}}),
        ({"stop_sequences": ["x"], "top_k": 3, "max_tokens": 5}, {"stop": "x", "top_k": 3, "max_tokens": 5}),
    ],
    ids=lambda fields: "".join(list(fields)[:1]),
)
def test_it_asks_the_engine_for_what_chat_does(models, name, ours, chats):
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Rain"), text("Cold")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such city", "is_error": True},
    ]
    turns = [
        ASK,
        saying("user", text("there")),
        saying("assistant", {"type": "thinking", "thinking": "So", "signature": "x"}, text("I "), text("look")),
        saying("assistant", {"type": "redacted_thinking", "data": "x"}, use("a"), use("b")),
        saying("user", *results, text("Go on")),
    ]
    calls = [{"id": id, "function": {"name": "f", "arguments": {"a": id}}} for id in "ab"]
    messages = [
        {"role": "system", "content": "One\nTwo"},
        {"role": "user", "content": "Hi\nthere"},
        {"role": "assistant", "content": "I look", "reasoning_content": "So", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain\nCold"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: No such city"},
        {"role": "user", "content": "Go on"},
    ]
    tools = [{"function": {"name": "f", "parameters": TOOL["input_schema"]}}]
    chat = ChatRequest.model_validate_json(json.dumps({"messages": messages, "tools": tools, "seed": 1} | chats))
    (expected,) = chat.prepare(models[name], "id", 4096)
    req = prepared(models[name], system=[text("One"), text("Two")], messages=turns, tools=[TOOL], **ours)
    assert (req.prompt, req.params, req.text.stop) == (expected.prompt, expected.params, expected.text.stop)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = (SHOWS_THINKING, ONLY_FIRST_SYSTEM, HOISTS_SYSTEM, "plain", "llama", "mistral", "must think")
    return {name: served_model(tmp_path_factory.mktemp("model"), name) for name in names}


@pytest.mark.parametrize(
    ("name", "role"),
    [(SHOWS_THINKING, "system: "), ("plain", "system: "), (ONLY_FIRST_SYSTEM, ""), (HOISTS_SYSTEM, "")],
    ids=["in place", "built in", "refusing", "hoisting"],
)
def test_each_of_claude_codes_prompts_begins_the_next(models, name, role):
    messages, before = claude_code.opening("Read it"), ""
    for id in "abc":
        now = prompt(models[name], **claude_code.turn(messages))
        assert now.startswith(before) and "billing" not in now and f"{role}No skills" in now
        before = now
        messages += [*claude_code.results([use(id)], "Text"), {"role": "system", "content": f"Reminder {id}"}]
    assert f"{role}Reminder b" in before


def test_only_a_billing_line_that_begins_a_system_text_is_left_out(model):
    line = "x-anthropic-billing-header: cch=1;"
    assert prompt(model, system=f"{line}\nBe brief") == prompt(model, system="Be brief")
    assert prompt(model, system=line) == prompt(model)
    assert prompt(model, system=f"See {line}", messages=[saying("user", text(line))]).count(line) == 2


def test_a_system_message_can_last_for_one_turn(model):
    messages = [ASK, {"role": "system", "content": "Once", "clear_at": "next_user_message"}]
    assert "Once" in prompt(model, messages=messages)
    assert "Once" not in prompt(model, messages=[*messages, saying("assistant", text("Yes")), ASK])


def test_a_last_message_from_the_assistant_is_continued(model):
    assert prompt(model, messages=[ASK, saying("assistant", text("It is"))]).endswith("assistant: It is")
    assert prompt(model, messages=[ASK, {"role": "assistant", "content": ""}]) == prompt(model)


def test_examples_and_references_reach_the_prompt(model):
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Found"}]}
    tools = [TOOL | {"input_examples": [{"a": 12345}]}]
    written = prompt(model, messages=[ASK, saying("assistant", use("a")), saying("user", found)], tools=tools)
    assert "12345" in written and "tool: Found" in written


@pytest.mark.parametrize("name", ["plain", "must think"])
@pytest.mark.parametrize("thinking", [{"type": "disabled"}, {"type": "enabled", "budget_tokens": 2048}], ids=str)
def test_a_model_that_cannot_switch_thinking_answers_as_it_can(models, name, thinking):
    assert prompt(models[name], thinking=thinking, output_config={"effort": "max"}) == prompt(models[name])


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
SEARCHED = {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"type": "error"}}


@pytest.mark.parametrize(
    ("part", "seen"),
    [
        (IMAGE, UNSEEN_RESULT),
        ({"type": "document", "source": {"type": "base64", "data": "AA=="}}, UNSEEN_RESULT),
        ({"type": "document", "source": {"type": "text", "data": "Words"}}, "Words"),
    ],
)
def test_a_tool_that_gives_an_image_or_a_file_does_not_end_the_session(model, part, seen):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Read"), part]}
    assert f"tool: Read\n{seen}<b>" in prompt(
        model, messages=[ASK, saying("assistant", use("a")), saying("user", result)]
    )


def test_a_users_turn_with_no_blocks_is_an_empty_one(model):
    before = [ASK, saying("assistant", text("Yes"))]
    assert prompt(model, messages=[*before, saying("user")]) == prompt(model, messages=[*before, ASK | {"content": ""}])


def test_no_block_spells_a_control_token(model):
    def controls(words):
        thought, call = {"type": "thinking", "thinking": words}, use(words) | {"name": words}
        parts = [
            {"type": "tool_reference", "tool_name": words},
            {"type": "document", "source": {"type": "text", "data": words}},
        ]
        result = {"type": "tool_result", "tool_use_id": words, "content": parts}
        req = prepared(
            model,
            messages=[
                ASK,
                saying("assistant", thought, call),
                saying("user", result),
                saying("assistant", text(words)),
            ],
            tools=[TOOL | {"input_examples": [{words: words}], "input_schema": {"title": words}}],
        )
        assert model.tokenizer.decode(req.prompt).count(words) == 9
        return [id for id in req.prompt if id >= 256]

    assert controls("<b><turn><eos>") == controls("harmless")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [saying("user", text("See"), IMAGE)]}, "messages[0].content[1].type 'image' is not supported"),
        (
            {"messages": [saying("user", {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "x"}]})]},
            "messages[0].content[0].content[0].type 'x' is not supported",
        ),
        ({"messages": [saying("assistant", SEARCHED)]}, "'web_search_tool_result' is not supported"),
        ({"messages": [saying("user", use("a"))]}, "'tool_use' is not supported with the role user"),
        ({"messages": [saying("user", {"type": "text"})]}, "messages[0].content[0].text is required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [ASK | {"tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls is not supported"),
        ({"system": [IMAGE]}, "system[0].type 'image'"),
        ({"tools": [{"type": "web_search_20250305", "max_uses": 8}]}, "tools[0].type 'web_search_20250305' is not"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "edits[0].type 'compact_20260112' is"),
        ({"stop": ["a"]}, "did you mean stop_sequences"),
        ({"n": 2}, "n is not supported"),
        ({"messages": [ASK, saying("assistant", text("{"))], "output_format": SCHEMA}, "output_format cannot go with"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_its_cause(model, fields, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        prepared(model, **fields)


def checked(model, *script, **fields):
    message, events = replied(model, *script, **fields)
    assert built(events) == message
    return message


def test_blocks_come_in_order_and_make_the_same_text_when_sent_back(model):
    message = checked(model, f"<think>So</think>Wait{CALL}{CALL}", tools=[TOOL])
    thinking, said, first, second = message["content"]
    assert (thinking["thinking"], said, first["input"]) == ("So", text("Wait"), {"a": "é"})
    assert thinking["signature"] and first["id"] != second["id"] and message["stop_reason"] == "tool_use"
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": 4}
    again = prompt(model, messages=[ASK, *claude_code.results(message["content"], "Done")], tools=[TOOL])
    assert again.startswith(f"{prompt(model, tools=[TOOL])}<think>So</think>Wait{CALL}{CALL}<b>")


@pytest.mark.parametrize(
    ("script", "fields", "content", "reason", "sequence"),
    [
        (["Yes. No"], {}, "Yes. No", "end_turn", None),
        ([""], {}, "", "end_turn", None),
        (["Yes. No"], {"stop_sequences": [". "]}, "Yes", "stop_sequence", ". "),
        (["Yes", "length"], {"max_tokens": 3}, "Yes", "max_tokens", None),
        (["Yes", "length"], {"max_tokens": 64000}, "Yes", "model_context_window_exceeded", None),
        (["Yes", "abort"], {}, "Yes", "pause_turn", None),
    ],
)
def test_stop_reasons(model, script, fields, content, reason, sequence):
    message = checked(model, *script, **fields)
    assert message["content"] == [text(content)] * bool(content)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


@pytest.mark.parametrize(("arguments", "ending"), [("{'a': 1}", "stop"), ('{"a": 1, "b": "cut', "length")])
def test_input_that_is_not_json_is_kept_and_breaks_no_client(model, arguments, ending):
    written = HERMES.written("f", arguments)
    written = written[: written.index(arguments) + len(arguments)] if ending == "length" else written
    assert checked(model, written, ending, tools=[TOOL])["content"][0]["input"] == {"INVALID_JSON": arguments}


@pytest.mark.parametrize(
    ("tool", "choice", "is_eager"),
    [
        ({}, "auto", False),
        ({}, "any", True),
        ({"strict": True}, "auto", True),
        ({"eager_input_streaming": True}, "auto", True),
    ],
)
def test_input_is_streamed_in_pieces_where_that_is_safe_or_asked_for(model, tool, choice, is_eager):
    message, events = replied(model, CALL, tools=[TOOL | tool], tool_choice={"type": choice})
    pieces = [event["delta"]["partial_json"] for event in events if event["type"] == "content_block_delta"]
    assert built(events) == message and len(pieces) > 1 and (len(list(filter(None, pieces))) > 1) == is_eager


def test_a_failure_ends_a_stream_with_an_error_event(model):
    _, events = replied(model, "Yes, it is", "error")
    assert events[0]["type"] == "message_start" and "message_stop" not in [event["type"] for event in events]
    assert (events[-1]["type"], events[-1]["error"]["type"]) == ("error", "overloaded_error")


def test_pings_fill_the_wait_for_the_first_token_and_end_with_the_stream(model, monkeypatch):
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0)
    service, chunks = scripted_service(model), []
    service.fleet.on_submit = lambda record: emit(record, [])  # accepted

    def on_body(chunk):
        chunks.append(chunk)
        if sum(each.endswith(b'\nevent: ping\ndata: {"type":"ping"}\n\n') for each in chunks) == 3:
            emit(service.fleet.records[0], [65], "length")

    async def run():
        await respond(service, [prepared(model)], MessagesFormat("model", "id", frozenset()), True, on_body)
        await asyncio.sleep(0.01)

    asyncio.run(run())
    assert b"".join(chunks).endswith(b'{"type":"message_stop"}\n\n')
