"""How the served model talks of tools and reasoning. It is learned at launch, by trying the chat template."""

import logging
import re
from typing import Any

from engine.errors import RequestError
from engine.settings import ModelSettings
from server.text.template import ChatTemplate
from server.tools import formats
from server.tools.history import Message, as_plain_turns, text_of, with_short_ids, with_single_calls

log = logging.getLogger(__name__)

_ASK = {"role": "user", "content": "Question"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "ProbeTool", "parameters": _PARAMETERS}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"key": "ProbeCall"}}}
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ProbeResult"}
_PARTS = [{"type": "text", "text": "ProbeFirst"}, {"type": "text", "text": "ProbeSecond"}]
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_SIGNS = {  # of each format, in a template's own writing of that call
    formats.HERMES: r'<tool_call>\s*\{\s*"(name": ?"probe"|arguments": ?\{)',
    formats.MISTRAL: r"\[TOOL_CALLS\]\[",
    formats.MISTRAL_SPACED: r"\[TOOL_CALLS\] \[",
    formats.MISTRAL_NAMED: r"\[TOOL_CALLS\]probe",
    formats.LLAMA: r'\{"name": ?"probe", ?"parameters": ?\{"key"',
}


class Dialect:
    def __init__(self, template: ChatTemplate | None, settings: ModelSettings) -> None:
        self._template = template
        self._source = "\n".join(template.sources) if template else ""
        self.reasoning = formats.chosen(
            "--reasoning-parser", settings.reasoning_parser, formats.REASONING_FORMATS, self._reasoning_format()
        )
        sample = self._with_calls(1)
        detected = next((format for format, sign in _SIGNS.items() if re.search(sign, sample)), None)
        calls = formats.chosen("--tool-call-parser", settings.tool_call_parser, formats.CALL_FORMATS, detected)
        if calls and detected and calls.name == detected.name:
            calls = detected  # the template knows which kind of its family it is
        self.built_in = not (calls and all(word in sample for word in ("ProbeTool", "ProbeCall", "ProbeResult")))
        self.calls = calls if calls and not self.built_in else formats.HERMES
        self._takes_parallel_calls = bool(self._with_calls(2))
        self._has_system_role = "ProbeSystem" in self._tried([{"role": "system", "content": "ProbeSystem"}, _ASK])
        self._roles_with_parts = self._roles_that_take_parts()
        self._keys = frozenset(_MESSAGE_KEYS).union(re.findall(r"""[.'"](\w+)""", self._source))
        if self.built_in and calls not in (None, formats.HERMES):
            log.warning("the chat template has no place for tools, so they use the built-in Hermes format")
        elif not calls and "ProbeTool" in sample:
            log.warning("no parser reads this chat template's tool calls, so tools use the built-in Hermes format")

    def frame(self) -> str:
        """What the template writes around an ordinary conversation, apart from reasoning."""
        text = self._tried([_ASK, {"role": "assistant", "content": "Answer"}, _ASK])
        for format in filter(None, formats.REASONING_FORMATS.values()):
            text = text.replace(format.opener, "").replace(format.closer, "")
        return text

    def readable(self, message: Message) -> Message:
        """With only the keys that the template names, and with its text parts joined unless it reads them."""
        message = {key: value for key, value in message.items() if key in self._keys}
        return message if message["role"] in self._roles_with_parts else message | {"content": text_of(message)}

    def adapted(self, messages: list[Message], tools: list[dict[str, Any]]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and variables to give the template."""
        if self.built_in:
            return as_plain_turns(messages, tools, self._has_system_role), {}
        if self.calls.name == "mistral":
            messages = with_short_ids(messages)
        if not self._takes_parallel_calls:
            messages = with_single_calls(messages)
        return messages, {"tools": tools} if tools else {}

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`, as templates spell it."""
        if not effort:
            return {}
        thinks = effort != "none"
        spellings = {"reasoning_effort": effort, "enable_thinking": thinks}
        variables = {name: value for name, value in spellings.items() if name in self._source}
        if not variables and thinks != bool(self.reasoning):
            problem = "this model does not reason" if thinks else "the chat template cannot turn reasoning off"
            raise RequestError("reasoning_effort", f"{effort!r} is not supported: {problem}")
        return variables

    def _reasoning_format(self) -> formats.ReasoningFormat | None:
        source, known = self._source, filter(None, formats.REASONING_FORMATS.values())
        return next((format for format in known if format.opener in source or format.closer in source), None)

    def _roles_that_take_parts(self) -> set[str]:
        """Other templates fail on a list, leave it out, or write it as Python or JSON would."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        chats: dict[str, list[Message]] = {
            **{role: [{"role": role, "content": _PARTS}, _ASK] for role in ("system", "developer")},
            "user": [_ASK | {"content": _PARTS}],
            "assistant": [_ASK, {"role": "assistant", "content": _PARTS}, _ASK],
            "tool": [_ASK, calling, _RESULT | {"content": _PARTS}],
        }
        written = {role: re.search("(?s)ProbeFirst(.*?)ProbeSecond", self._tried(chat)) for role, chat in chats.items()}
        return {role for role, found in written.items() if found and not re.search("""['"]text['"]""", found[1])}

    def _with_calls(self, count: int) -> str:
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        return self._tried([_ASK, calling, *[_RESULT] * count], tools=[_TOOL])

    def _tried(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, True, variables) if self._template else ""
        except RequestError:
            return ""
