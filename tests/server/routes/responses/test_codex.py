"""Requests in the shapes that Codex CLI 0.177 sends, which depend on the model's name. The words are our own."""

import json

import pytest

from tests.server.routes.responses.test_responses import call


def function(name, *required):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in required}}
    parameters |= {"required": list(required), "additionalProperties": False}
    return {"type": "function", "name": name, "description": "Does it.", "strict": False, "parameters": parameters}


def custom(name):
    format = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    return {"type": "custom", "name": name, "description": "Takes text.", "format": format}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": f"msg_{role}", "role": role, "content": content}


SEARCH = {"type": "web_search", "external_web_access": False}
GOALS = namespace("goals", function("get_goal", "id") | {"defer_loading": True})
FINDER = function("", "query") | {"type": "tool_search", "execution": "client", "name": None, "strict": None}
OPENING = [message("developer", "You write code."), message("developer", "Skills.", "Rules."), message("user", "Go")]
COMMON = {
    "model": "default",
    "stream": True,
    "store": False,
    "input": OPENING,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "client_metadata": {"thread_id": "thread-1"},
}
BROUGHT = {"type": "additional_tools", "id": "at_1", "role": "developer"}
# The request, and for each turn the name that the model calls, and the item's type, namespace and name.
SESSIONS = {
    "an unknown model": (
        {"tools": [function("exec_command", "cmd"), GOALS, SEARCH], "reasoning": {"summary": "auto"}},
        [
            ("exec_command", "function_call", None, "exec_command"),
            ("goals.get_goal", "function_call", "goals", "get_goal"),
        ],
    ),
    "tools to be found": (
        {
            "tools": [custom("apply_patch"), FINDER, SEARCH | {"external_web_access": True}],
            "reasoning": {"effort": "medium"},
            "text": {"verbosity": "low"},
        },
        [
            ("apply_patch", "custom_tool_call", None, "apply_patch"),
            ("tool_search", "tool_search_call", None, None),
            ("goals.get_goal", "function_call", "goals", "get_goal"),
        ],
    ),
    "tools in the input": (
        {
            "input": [BROUGHT | {"tools": [namespace("functions", custom("exec")), GOALS]}, *OPENING],
            "parallel_tool_calls": False,
            "reasoning": {"effort": "low", "context": "all_turns"},
        },
        [("exec", "custom_tool_call", "functions", "exec"), ("goals.get_goal", "function_call", "goals", "get_goal")],
    ),
}


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_of_several_turns(server, name):
    fields, turns = SESSIONS[name]
    request, picture = COMMON | fields, {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    for turn, (called, *expected) in enumerate(turns):
        thought, item = server.respond(request, f"<think>Step {turn}</think>" + call(called, input="x"))["output"]
        assert [item.get(key) for key in ("type", "namespace", "name")] == expected
        result = {"type": f"{item['type']}_output", "output": [{"type": "input_text", "text": f"Done {turn}"}, picture]}
        if called == "tool_search":
            result = {"type": "tool_search_output", "execution": "client", "status": "completed", "tools": [GOALS]}
        request["input"] = [*request["input"], thought | {"content": None}, item, result | {"call_id": item["call_id"]}]
    assert server.respond(request, "Finished.")["output"][0]["content"][0]["text"] == "Finished."
    for turn, (called, *_) in enumerate(turns):
        assert f"<think>Step {turn}</think>" + call(called, input="x") + "<b><turn>tool: " in server.prompt
    assert "web_search" not in server.prompt and "Done 0\n[The tool gave an image" in server.prompt
    assert not server.service.store._ledger.size and json.dumps("goals.get_goal") in server.prompt.partition("<b>")[0]
