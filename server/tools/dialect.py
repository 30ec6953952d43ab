"""How the served model talks of tools and reasoning. It is learned at launch, by trying the chat template."""

import logging
import re
from typing import Any

from engine.errors import RequestError
from engine.settings import ModelSettings
from server.text.template import ChatTemplate
from server.tools import formats, history
from server.tools.history import Message, text_of
from server.tools.schemas import plain_schema

log = logging.getLogger(__name__)

_ASK = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_SYSTEM = {"role": "system", "content": "ProbeSystem"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "ProbeTool", "parameters": _PARAMETERS}}
_REFERRING = {"type": "object", "properties": {"key": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["ProbeEnum"]}}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": {"key": "ProbeCall"}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "ProbeResult"}
_PARTS = [{"type": "text", "text": "ProbeFirst"}, {"type": "text", "text": "ProbeSecond"}]
_SWITCHES = "enable_thinking", "thinking"
_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Dialect:
    def __init__(self, template: ChatTemplate | None, settings: ModelSettings) -> None:
        self._template = template
        self._source = "\n".join(template.sources) if template else ""
        self.reasoning = formats.chosen(
            "--reasoning-parser", settings.reasoning_parser, formats.REASONING_FORMATS, self._reasoning_format()
        )
        self._takes_text = "ProbeCall" not in self._tried([_ASK, _CALLING, _RESULT], tools=[_TOOL])  # as arguments
        detected, sample = self._call_format()
        calls = formats.chosen("--tool-call-parser", settings.tool_call_parser, formats.CALL_FORMATS, detected)
        self._writes_calls, self._tool_prompt = "ProbeCall" in sample, None
        if calls and calls.tool_prompt and template and template.added_tokens.issuperset(calls.reserved):
            self._tool_prompt = None if "ProbeTool" in sample else calls.tool_prompt
            rounds = self._tried([_ASK, *[self._calling(1), _RESULT] * 2], tools=[_TOOL])
            self._writes_calls &= calls.marker in rounds.partition("ProbeResult")[2]  # some open only the first round
        can_write = self._writes_calls or (calls is detected and calls and not calls.notation)
        shows_tools = self._tool_prompt or "ProbeTool" in sample
        self.built_in = not (calls and can_write and shows_tools and "ProbeResult" in sample)
        self.calls = calls if calls and not self.built_in else formats.HERMES
        self._calls_of_two = self._with_calls(2).count("ProbeCall")
        self._refuses_words = not self._with_calls(1, content="ProbeWords", reasoning_content="Thought")
        self._defers_words = "ProbeWords" in self._with_calls(1, content="ProbeWords").partition("ProbeResult")[2]
        self._takes_bare_tools = bool(self._tried([_ASK], tools=[_TOOL | {"function": {"name": "probe"}}]))
        self._switches = [name for name in _SWITCHES if self._heeds(name) or self._heeds(name, tools=[_TOOL])]
        self._has_system_role = "ProbeSystem" in self._tried([_SYSTEM, _ASK])
        self._takes_later_system = "ProbeSystem" in self._tried([_ASK, _ANSWER, _SYSTEM, _ASK])
        reminded = self._tried([_ASK, _ANSWER, _ASK, _SYSTEM]).rpartition(_ASK["content"])[2]
        self.keeps_later_system = self._takes_later_system and "ProbeSystem" in reminded  # in its place
        self._takes_stray_results = "ProbeResult" in self._tried([_ASK, _ANSWER, _RESULT], tools=[_TOOL])
        self._shows_references = "ProbeEnum" in self._tried([_ASK], tools=[_with_parameters(_TOOL, _REFERRING)])
        self._roles_with_parts = self._roles_that_take_parts()
        self._keys = frozenset(_MESSAGE_KEYS).union(re.findall(r"""[.'"](\w+)""", self._source))
        if self.built_in and calls not in (None, formats.HERMES):
            log.warning("the chat template has no place for tools, so they use the built-in Hermes format")
        elif not calls and "ProbeTool" in sample:
            log.warning("no parser reads this chat template's tool calls, so tools use the built-in Hermes format")

    def frame(self) -> str:
        """What the template writes around an ordinary conversation, apart from reasoning."""
        text = self._tried([_ASK, _ANSWER, _ASK])
        for format in formats.KNOWN_REASONING:
            text = text if format.channels else text.replace(format.opener, "").replace(format.closer, "")
        return text

    @property
    def reserved_tokens(self) -> frozenset[str]:
        return self._template.added_tokens.intersection(self.calls.reserved) if self._template else frozenset()

    def readable(self, message: Message) -> Message:
        """With only the keys that the template names, and with its text parts joined unless it reads them."""
        message = {key: value for key, value in message.items() if key in self._keys}
        return message if message["role"] in self._roles_with_parts else message | {"content": text_of(message)}

    def instructed(self, messages: list[Message], instruction: str) -> list[Message]:
        """With one more instruction at the start, where it stays the same from turn to turn."""
        first, *rest = messages
        if self._has_system_role and first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": instruction}, *messages]
        return [first | {"content": f"{text_of(first)}\n\n{instruction}"}, *rest]

    def adapted(self, messages: list[Message], tools: list[dict[str, Any]]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and variables to give the template."""
        if self._has_system_role and not self._takes_later_system:
            messages = history.with_one_system(messages)
        if self.built_in:
            return history.as_plain_turns(messages, tools, self._has_system_role), {}
        format = self.calls
        if self._writes_calls:
            messages = self._with_writable_calls(messages)
        else:
            messages = [history.with_calls_as_text(each, format) for each in messages]
        if self._tool_prompt:
            return history.with_tool_prompt(messages, tools, self._tool_prompt) if tools else messages, {}
        if tools and format.tools_key and not self._writes_calls:
            return history.with_tools_in_system(messages, tools, format.tools_key), {}
        if not self._takes_bare_tools:
            tools = [tool | {"function": tool["function"] | _TOOL_DEFAULTS | tool["function"]} for tool in tools]
        if not self._shows_references:
            given = ((tool, tool["function"].get("parameters")) for tool in tools)
            tools = [_with_parameters(tool, plain_schema(schema)) if schema else tool for tool, schema in given]
        return messages, {"tools": tools} if tools else {}

    def effort_variables(self, effort: str | None) -> dict[str, Any]:
        """OpenAI's `reasoning_effort`, as templates spell it."""
        if not effort:
            return {}
        if self.reasoning and effort not in (known := self.reasoning.efforts or (effort,)):
            raise RequestError("reasoning_effort", f"{effort!r} is not supported: this model knows {', '.join(known)}")
        thinks = effort != "none"
        variables: dict[str, Any] = dict.fromkeys(self._switches, thinks)
        variables |= {"reasoning_effort": effort} if "reasoning_effort" in self._source else {}
        if not variables and thinks != bool(self.reasoning):
            problem = "this model does not reason" if thinks else "the chat template cannot turn reasoning off"
            raise RequestError("reasoning_effort", f"{effort!r} is not supported: {problem}")
        return variables

    def _heeds(self, switch: str, **others: Any) -> bool:
        return self._tried([_ASK], **others, **{switch: True}) != self._tried([_ASK], **others, **{switch: False})

    def _with_writable_calls(self, messages: list[Message]) -> list[Message]:
        if self.calls.numbered or not self._takes_stray_results:
            messages = history.with_attributed_results(messages)
        if self.calls.short_ids:
            messages = history.with_short_ids(messages)
        if self.calls.numbered:
            messages = history.with_numbered_ids(messages, self.calls)
        if self._takes_text:
            messages = list(map(history.with_text_arguments, messages))
        elif self.calls.notation:
            messages = list(map(history.with_object_arguments, messages))
        if self._refuses_words:
            messages = list(map(history.with_words_as_reasoning, messages))
        elif self._defers_words and messages[-1]["role"] == "tool":  # they would end the turn that is to go on
            start = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
            messages = [*messages[:start], *map(history.with_words_as_reasoning, messages[start:])]
        if self._calls_of_two < 2:
            messages = (history.with_paired_calls if self._calls_of_two else history.with_single_calls)(messages)
        return messages

    def _reasoning_format(self) -> formats.ReasoningFormat | None:
        for format in formats.KNOWN_REASONING:
            if any(each in self._source for each in ([format.sign] if format.sign else [format.opener, format.closer])):
                return format
        return None

    def _call_format(self) -> tuple[formats.CallFormat | None, str]:
        """And what the template makes of a tool, a call and its result."""
        sample = self._with_calls(1)
        if "ProbeCall" in sample:
            return next((each for each in formats.KNOWN_CALLS if re.search(each.sign, sample)), None), sample
        for format in formats.KNOWN_CALLS:
            keyed = history.with_tools_in_system([_ASK, _RESULT], [_TOOL], format.tools_key)
            if re.search(format.prompt_sign, shown := self._tried(keyed) if format.tools_key else sample):
                return format, shown
        return None, sample

    def _roles_that_take_parts(self) -> set[str]:
        """Other templates fail on a list, leave it out, or write it as Python or JSON would."""
        chats: dict[str, list[Message]] = {
            **{role: [{"role": role, "content": _PARTS}, _ASK] for role in ("system", "developer")},
            "user": [_ASK | {"content": _PARTS}],
            "assistant": [_ASK, {"role": "assistant", "content": _PARTS}, _ASK],
            "tool": [_ASK, self._calling(1), _RESULT | {"content": _PARTS}],
        }
        written = {role: re.search("(?s)ProbeFirst(.*?)ProbeSecond", self._tried(chat)) for role, chat in chats.items()}
        return {role for role, found in written.items() if found and not re.search("""['"]text['"]""", found[1])}

    def _with_calls(self, count: int, **words: str) -> str:
        return self._tried([_ASK, self._calling(count) | words, *[_RESULT] * count], tools=[_TOOL])

    def _calling(self, count: int) -> Message:
        message = _CALLING | {"tool_calls": [_CALL] * count}
        return history.with_text_arguments(message) if self._takes_text else message

    def _tried(self, messages: list[Message], **variables: Any) -> str:
        variables["strftime_now"] = "2025-01-01"  # or two tries could differ by the clock
        try:
            return self._template.render(messages, True, variables) if self._template else ""
        except RequestError:
            return ""


def _with_parameters(tool: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"parameters": parameters}}
