"""Chat's route from a request to its message, with a scripted reply in place of a worker's."""

import hashlib
import json

import pytest

from engine.errors import RequestError
from server.generation.choice import Choice
from server.routes.chat import ChatFormat, ChatRequest
from server.tools.formats import HERMES
from tests.checkpoints import EOS
from tests.server.dialects import TEMPLATES, served_model, tool
from tests.server.scripted import advances, new_record

ASK = {"role": "user", "content": "Hi"}
PARTS = [{"type": "text", "text": "Rain"}, {"type": "text", "text": ""}, {"type": "text", "text": "4 degrees"}]
CALLED = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALL = HERMES.written("f", '{"a": 1}')


def request(**fields):
    body = ChatRequest.model_validate_json(json.dumps({"messages": [ASK], "seed": 1} | fields))
    body.refuse_unsupported()
    return body


def history(content):
    return [
        {"role": "system", "content": content},
        {"role": "user", "content": content},
        {"role": "assistant", "content": content, "tool_calls": [CALLED]},
        {"role": "tool", "content": content, "tool_call_id": "abcdefghi"},
        {"role": "user", "content": content},
    ]


@pytest.mark.parametrize("name", ["plain", "hermes", "llama", "mistral"])
@pytest.mark.parametrize("continued", [False, True])
def test_text_parts_get_a_line_each(tmp_path, name, continued):
    model, more = served_model(tmp_path, name), {"tools": [tool("f")], "continue_final_message": continued}
    text = request(messages=history(PARTS), **more).text(model)
    assert text == request(messages=history("Rain\n4 degrees"), **more).text(model)
    assert text.count("Rain\n4 degrees") == 5


READS_PARTS = (
    "{% if m.content is string or m.role == 'system' %}{{ m.content }}"
    "{% else %}{% for p in m.content %}({{ p.text }}){% endfor %}{% endif %}"
)


def test_a_template_that_reads_parts_gets_them_in_the_roles_where_it_does(tmp_path):
    model = served_model(tmp_path, TEMPLATES["hermes"].replace("{{ m.content }}", READS_PARTS))
    text = request(messages=history(PARTS)).text(model)
    assert text.startswith("<turn>system: Rain\n4 degrees<b>") and text.count("(Rain)(4 degrees)") == 4

    model = served_model(tmp_path, TEMPLATES["plain"].replace("{{ m.content | trim }}", READS_PARTS))
    text = request(messages=history(PARTS), tools=[tool("f")]).text(model)  # the built-in format rewrites the others
    assert text.count("(Rain)(4 degrees)") == 1 and text.count("Rain\n4 degrees") == 4


def test_neither_parts_nor_a_clients_keys_can_spell_a_control_token(tmp_path):
    model = served_model(tmp_path, "{% for p in messages[0].content %}{{ p.text }}{% endfor %}{{ messages[0].plan }}")
    parts = [{"type": "text", "text": text} for text in ("<eo", "s>")]
    (job,) = request(messages=[ASK | {"content": parts, "plan": "<eos>"}]).prepare(model, "id", 4096)
    assert (model.tokenizer.decode(job.prompt), len(job.prompt)) == ("<eos><eos>", 10)


def test_keys_that_a_client_keeps_in_its_history_change_nothing(tmp_path):
    model, own = served_model(tmp_path, "{{ messages | tojson }}"), {"metadata": {"a": [1]}, "createdAt": 5}
    messages = [each | own | {"id": "msg_1"} for each in history([PARTS[0] | own])]
    messages[2]["tool_calls"] = [CALLED | own | {"function": CALLED["function"] | own}]
    assert request(messages=messages).text(model) == request(messages=history("Rain")).text(model)


def test_a_key_that_the_template_reads_reaches_it(tmp_path):
    model = served_model(tmp_path, TEMPLATES["plain"].replace("<b>", "{{ m.plan }}{{ m['mood'] }}<b>"))
    assert request(messages=[ASK | {"plan": "A", "mood": "B"}]).text(model).startswith("<turn>user: HiAB<b>")


def test_what_only_the_template_for_tools_reads_reaches_it(tmp_path):
    for_tools = TEMPLATES["may think"].replace("{{ m.content }}", "{{ m.content }}{{ m.plan }}")
    model = served_model(tmp_path, {"default": TEMPLATES["plain"], "tool_use": for_tools})
    text = request(messages=[ASK | {"plan": "A"}], tools=[tool("f")], reasoning_effort="none").text(model)
    assert text.endswith("user: HiA<b><turn>assistant: <think></think> ")


@pytest.mark.parametrize("key", ["images", "prefix", "partial", "function_call", "audio"])
def test_a_key_that_asks_for_a_missing_feature_is_refused(key):
    with pytest.raises(RequestError, match=rf"messages\[0\].{key} is not supported"):
        request(messages=[ASK | {key: True}])


def test_an_assistants_words_under_another_key_are_not_lost(tmp_path):
    model, silent = served_model(tmp_path, "plain"), {"role": "assistant", "id": "1", "content": None}
    assert "assistant: <b>" in request(messages=[silent]).text(model)
    with pytest.raises(RequestError, match=r"messages\[0\].content is required"):
        request(messages=[{"role": "assistant", "parts": PARTS}]).text(model)


def reply(model, text, ending="stop", **fields):
    """The unstreamed entry and usage for a model that writes `text`, once a stream has given the same."""
    ids = model.tokenizer.encode(text) + [EOS] * (ending == "stop")

    def run(outputs):
        (job,) = body.prepare(model, "id", 4096)
        return advances(Choice(0, job, new_record(), model.tokenizer), outputs, ending)

    format = ChatFormat(model, body := request(**fields), "id", 0)
    whole, entries = format.whole(list(run([ids]))), []
    for delta in run([[id] for id in ids]):
        chunk = format.event(delta)
        assert format.framed(delta) == [format.frame(chunk)]  # by a mold or not
        entries.append(chunk["choices"][0])
    (entry,) = whole["choices"]
    for key in ("content", "reasoning_content"):
        assert "".join(each["delta"].get(key) or "" for each in entries) == (entry["message"].get(key) or "")
    calls = [call for each in entries for call in each["delta"].get("tool_calls", ()) if "id" in call]
    assert [call["id"] for call in calls] == [call["id"] for call in entry["message"].get("tool_calls", ())]
    assert entries[-1]["finish_reason"] == entry["finish_reason"]
    return entry | entry["message"] | whole["usage"]


@pytest.mark.parametrize(
    ("name", "text", "stop", "reasoning", "content", "matched"),
    [
        ("may think", "<think>So. Hm.</think>Yes. No.", ".", "So. Hm.", "Yes", "."),
        ("may think", "\n<think>\nSo\n\nHm\n</think>\n\nYes\nNo", "\n", "So\n\nHm", "Yes", "\n"),
        ("must think", "So<</think>a<b", "<", "So<", "a", "<"),
        ("must think", "So. Hm.", ".", "So. Hm.", "", EOS),
        ("must think", "a</think>b", ["a<", ">b"], "a", "b", EOS),
        ("mistral named", "So.[/THINK]Yes.", ".", "So.", "Yes", "."),
        ("may think", "Yes. No.", ".", None, "Yes", "."),
        ("may think", " <this", "<t", None, " ", "<t"),
        ("may think", " \n", "\n", None, " ", "\n"),
        ("may think", "<think>So.</think>Yes.", [".", "</think>"], "So.", "", "</think>"),
    ],
)
def test_stop_strings_apply_to_the_answer(tmp_path, name, text, stop, reasoning, content, matched):
    model = served_model(tmp_path, name)
    entry = reply(model, text, stop=stop)
    assert (entry["reasoning_content"], entry["content"], entry["matched_stop"]) == (reasoning, content, matched)
    unseparated = reply(model, text, stop=stop, separate_reasoning=False)
    assert text.startswith(unseparated["content"]) and unseparated["content"].endswith(content)
    assert (unseparated["matched_stop"], unseparated["completion_tokens"]) == (matched, entry["completion_tokens"])


def test_a_call_in_reasoning_counts_if_the_model_ends_its_reply_there(tmp_path):
    model, text = served_model(tmp_path, "may think"), f"<think>So\n{CALL}"
    entry = reply(model, text, tools=[tool("f")])
    assert (entry["finish_reason"], entry["reasoning_content"], entry["content"]) == ("tool_calls", "So", None)
    assert [call["function"] for call in entry["tool_calls"]] == [{"name": "f", "arguments": '{"a": 1}'}]
    assert entry["completion_tokens_details"] == {"reasoning_tokens": 4}
    for cut in (
        reply(model, text, "length", tools=[tool("f")]),
        reply(model, text, "abort", tools=[tool("f")]),
        reply(model, text + "</think>", tools=[tool("f")], stop="</think>"),
    ):
        assert cut["reasoning_content"] == f"So\n{CALL}" and "tool_calls" not in cut


def test_a_calls_id_comes_from_the_prompt_the_seed_and_its_place(tmp_path):
    entry = reply(served_model(tmp_path, "hermes"), CALL * 2, tools=[tool("f")], input_ids=[5, 6], seed=-3)
    digests = [hashlib.sha256(b"[[5,6],-3,0,%d]" % place).hexdigest() for place in range(2)]
    assert [call["id"] for call in entry["tool_calls"]] == [f"call_{digest[:24]}" for digest in digests]
