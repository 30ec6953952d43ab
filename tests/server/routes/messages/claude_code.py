"""Requests in the shape that Claude Code 2.1 sends, by Anthropic's types and users' reports. The wording is ours."""

import json
import secrets

PATH = "/v1/messages?beta=true"
HEADERS = {
    "anthropic-version": "2023-06-01",
    "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27",
    "anthropic-dangerous-direct-browser-access": "true",
    "user-agent": "claude-cli/2.1.208 (external, cli)",
    "x-app": "cli",
    "x-api-key": "none",
}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
READ = {
    "name": "Read",
    "description": "Reads a file.",
    "input_schema": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"file_path": {"type": "string"}, "limit": {"type": "integer", "exclusiveMinimum": 0}},
        "required": ["file_path"],
        "additionalProperties": False,
    },
}
LIST = {"name": "mcp__notes__list", "description": "", "input_schema": {"type": "object"}, "defer_loading": True}
QUOTA_PROBE = {"model": "claude-haiku-4-5", "max_tokens": 1, "messages": [{"role": "user", "content": "quota"}]}


def text(words):
    return {"type": "text", "text": words}


def opening(task):
    context = text("<system-reminder>\nThe folder is /project.\n</system-reminder>")
    return [{"role": "user", "content": [context, text(task)]}, {"role": "system", "content": "No skills are set up."}]


def results(blocks, content):
    """The turns that follow a reply's calls."""
    calls = [block for block in blocks if block["type"] == "tool_use"]
    answers = [{"type": "tool_result", "tool_use_id": call["id"], "content": content} for call in calls]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": answers}]


def turn(messages):
    """Only the last block carries the mark for the cache."""
    *earlier, last = messages
    *blocks, final = [text(last["content"])] if isinstance(last["content"], str) else last["content"]
    billing = f"x-anthropic-billing-header: cc_version=2.1.208.a1b; cc_entrypoint=cli; cch={secrets.token_hex(3)};"
    return {
        "model": "claude-opus-4-8",
        "max_tokens": 64000,
        "stream": True,
        "system": [text(billing), text("You are a coding agent.") | CACHED, text("Answer in one line.") | CACHED],
        "messages": [*earlier, last | {"content": [*blocks, final | CACHED]}],
        "tools": [READ, LIST],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "diagnostics": {"previous_message_id": None},
        "metadata": {"user_id": json.dumps({"device_id": "d", "session_id": "s"})},
    }
