"""What a reply becomes in Responses' words, and what items become in the prompt."""

import json

import pytest

from server.generation.conversation import nearest_effort
from server.routes.responses.items import packed
from tests.server.apis import WEATHER
from tests.server.dialects import ID, served_model

FUNCTION = {"type": "function", **WEATHER}
SHELL = {"type": "custom", "name": "shell"}
ASK = {"input": "Weather?", "tools": [FUNCTION, SHELL], "seed": 1}

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(response):
    return [
        (item["type"], item["content"][0]["text"] if "content" in item else item.get("input", item.get("arguments")))
        for item in response["output"]
    ]


SAYS = "<think>\nHm, é.\n</think>\n\nI will look." + call("get_weather", city="Oslo") + call("shell", input='ls "é"\n')


@streamed_or_not
def test_a_reply_is_a_list_of_items(server, stream):
    response = server.respond(ASK | {"stream": stream}, SAYS + "Wait.")
    assert said(response) == [
        ("reasoning", "Hm, é."),
        ("message", "I will look."),
        ("function_call", '{"city": "Oslo"}'),
        ("custom_tool_call", 'ls "é"\n'),
        ("message", "\nWait."),
    ]
    assert {response["status"], *(item["status"] for item in response["output"])} == {"completed"}
    usage, encode = response["usage"], server.model.tokenizer.encode
    assert (usage["input_tokens"], usage["output_tokens"]) == (len(server.submission.prompt), len(encode(SAYS)) + 6)
    assert usage["output_tokens_details"] == {"reasoning_tokens": len(encode("<think>\nHm, é.\n</think>"))}


@streamed_or_not
@pytest.mark.parametrize(
    ("says", "reason", "status", "last"),
    [
        ("", "stop", "completed", ("message", "")),
        ("<think>Hm</think>", "stop", "completed", ("message", "")),
        ("<think>Hm", "length", "incomplete", ("reasoning", "Hm")),
        (call("get_weather", city="Oslo")[:-18], "length", "incomplete", ("function_call", '{"city": "Os')),
        (call("shell", input="ls -l")[:-18], "length", "incomplete", ("custom_tool_call", '{"input": "ls ')),
        (call("shell", input="rm a/b")[:-17], "stop", "completed", ("custom_tool_call", '{"input": "rm a/')),
        (call("shell", command="ls"), "stop", "completed", ("custom_tool_call", '{"command": "ls"}')),
    ],
)
def test_how_a_reply_ends(server, stream, says, reason, status, last):
    response = server.respond(ASK | {"stream": stream}, says, reason)
    assert (response["status"], response["output"][-1]["status"], said(response)[-1]) == (status, status, last)
    assert response["incomplete_details"] == ({"reason": "max_output_tokens"} if reason == "length" else None)


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_stream_that_fails_never_says_that_half_a_call_is_done(server, reason):
    reply = server.post(ASK | {"stream": True}, says := call("shell", input="rm -r a/b")[:-18], reason)
    assert "response.output_item.added" in reply.text and ".done" not in reply.text
    response = server.respond(ASK | {"stream": True}, says, reason)
    assert (response["status"], response["error"]["code"]) == ("failed", "server_error")


@pytest.mark.parametrize("way", ["whole", "encrypted_content", "summary", "references", "previous_response_id"])
def test_output_goes_back_as_the_message_that_chat_would_send(server, way):
    response = server.respond(ASK | {"include": ["reasoning.encrypted_content"]}, SAYS)
    thought, *rest = items = response["output"]
    ids = [item["call_id"] for item in items[2:]]
    results = [
        {"type": "function_call_output", "call_id": ids[0], "output": "Snow"},
        {"type": "custom_tool_call_output", "call_id": ids[1], "output": [{"type": "input_text", "text": "é"}]},
    ]
    items = {
        "encrypted_content": [thought | {"content": None}, *rest],
        "summary": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm, é."}]}, *rest],
        "references": [{"type": "item_reference", "id": item["id"]} for item in items],
    }.get(way, items)
    question = {"role": "user", "content": "Weather?"}
    more = {way: response["id"], "input": results} if way[0] == "p" else {"input": [question, *items, *results]}
    server.respond({"instructions": "Be brief."} | more)
    prompt = server.submission.prompt
    functions = [("get_weather", {"city": "Oslo"}), ("shell", {"input": 'ls "é"\n'})]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in functions]
    messages = [
        {"role": "system", "content": "Be brief."},
        question,
        {"role": "assistant", "reasoning_content": "Hm, é.", "content": "I will look.", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in ("Snow", "é")),
    ]
    assert server.post({"messages": messages}, path="/v1/chat/completions").status_code == 200
    assert prompt == server.submission.prompt and "<think>Hm, é.</think>" in server.prompt


@pytest.mark.parametrize(
    ("fields", "in_chat"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, None),
        ({"tool_choice": "none", "top_k": 5, "stop": ["x"], "temperature": 0.5}, None),
        (
            {"tool_choice": {"type": "function", "name": "get_weather"}},
            {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}},
        ),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "get_weather"}],
                }
            },
            {"tool_choice": "required"},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "schema": WEATHER["parameters"]}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": WEATHER["parameters"]}}},
        ),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"max_output_tokens": 7}, {"max_tokens": 7}),
    ],
    ids=lambda fields: ",".join(fields or ()),
)
def test_fields_make_the_request_that_chats_do(server, fields, in_chat):
    server.respond(ASK | {"tools": [FUNCTION]} | fields)
    ours = server.submission
    chat = {"messages": [{"role": "user", "content": "Weather?"}], "tools": [{"function": WEATHER}], "seed": 1}
    assert server.post(chat | (in_chat or fields), path="/v1/chat/completions").status_code == 200
    assert (ours.prompt, ours.params) == (server.submission.prompt, server.submission.params)


@pytest.mark.parametrize(
    ("fields", "system"),
    [
        ({}, "<turn>system: When"),
        ({"instructions": "Be brief."}, "<turn>system: Be brief.\n\nWhen"),
        ({"tool_choice": "required"}, None),
        ({"tool_choice": "none"}, None),
    ],
)
def test_a_model_that_may_call_or_answer_is_shown_the_answers_schema(server, fields, system):
    server.respond(ASK | fields | {"text": {"format": {"type": "json_schema", "schema": {"title": "<eos>"}}}})
    assert ('{"title": "<eos>"}' in server.prompt) == bool(system) and (system or "") in server.prompt
    assert ID["<eos>"] not in server.submission.prompt


def test_no_item_spells_a_control_token(server):
    def controls(words):
        items = [
            {"type": "reasoning", "encrypted_content": packed(words)},
            {"type": "custom_tool_call", "call_id": words, "namespace": words, "name": words, "input": words},
            {"type": "custom_tool_call_output", "call_id": words, "output": words},
        ]
        tool = SHELL | {"format": {"type": "grammar", "syntax": "lark", "definition": words}}
        tools = [{"type": "namespace", "name": "a", "description": words, "tools": [tool]}]
        first = server.respond({"input": items})
        server.respond({"input": "Go on", "previous_response_id": first["id"], "tools": tools})
        assert server.prompt.count(words) == 7
        return [id for id in server.submission.prompt if id >= 256]

    assert controls("<b><turn><eos>") == controls("harmless")


def test_a_namespace_is_described_once(server):
    group = {"type": "namespace", "name": "a", "description": "Of a kind", "tools": [FUNCTION, SHELL]}
    server.respond(ASK | {"tools": [group]})
    assert [server.prompt.count(each) for each in ("Of a kind", '"a.get_weather"', '"a.shell"')] == [1, 1, 1]


def test_an_effort_is_never_refused(tmp_path):
    assert nearest_effort(served_model(tmp_path, "hermes"), "high") == "none"
    assert nearest_effort(served_model(tmp_path, "must think"), "none") == "minimal"
    assert nearest_effort(served_model(tmp_path, "may think"), "high") == "high"


def user(part):
    return {"input": [{"role": "user", "content": [part]}]}


REFUSED = [
    *(
        ({"tools": [FUNCTION, {"type": kind, "its_option": 1}]}, "tools[1].type", f"'{kind}' is not supported")
        for kind in ("web_search", "file_search", "code_interpreter", "mcp", "image_generation", "tool_search")
    ),
    ({"tools": [{"type": "web_search", "external_web_access": True}]}, "tools[0].type", "'web_search'"),
    ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "'web_search'"),
    ({"tool_choice": {"type": "custom", "name": "other"}}, "tool_choice.name", "not in tools"),
    ({"tools": [FUNCTION, FUNCTION]}, "tools[1].name", "repeats"),
    ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
    ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].function", "not supported"),
    (
        {"tools": [SHELL, {"type": "namespace", "name": "a", "tools": [SHELL, SHELL | {"name": "a b"}]}]},
        "tools[1].tools[1].name",
        "letters",
    ),
    ({"tools": [SHELL | {"name": f"f{index}"} for index in range(1025)]}, "tools", "limit of 1024"),
    ({"tools": [{"type": "namespace", "name": "a" * 257, "tools": [SHELL]}]}, "tools[0].name", "256"),
    ({"input": None}, "input", "at least one"),
    ({"input": "word " * 2**20}, "input", "context length"),
    ({"input": [{"role": "user"}]}, "input[0].content", "required"),
    ({"input": [{"content": "Hi"}]}, "input[0].role", "required"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
    ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "required"),
    ({"input": [{"type": "reasoning", "encrypted_content": "baton1:?"}]}, "input[0].encrypted_content", "damaged"),
    (user({"type": "input_image", "image_url": "a"}), "input[0].content[0].type", "'input_image'"),
    (user({"type": "input_text"}), "input[0].content[0].text", "required"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ({"n": 2}, "n", "must be 1"),
    ({"background": True}, "background", "not supported"),
    ({"conversation": "conv_1"}, "conversation", "not supported"),
    ({"truncation": "auto"}, "truncation", "not supported"),
    ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
    ({"previous_response_id": "resp_1"}, "previous_response_id", "not found"),
]


@pytest.mark.parametrize(("change", "field", "cause"), REFUSED, ids=[f"{it}: {cause}" for _, it, cause in REFUSED])
def test_a_refusal_names_the_field(server, change, field, cause):
    reply = server.post(ASK | {"stream": True} | change)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and cause in error["message"]
    assert not server.service.fleet.records and not server.service.store._ledger.size
