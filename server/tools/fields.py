"""The request fields that describe tools, and what they ask for together."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from engine.errors import RequestError
from server.protocol.body import Body, Items, OrEmpty
from server.tools.formats import NAME_CHARACTER

MAX_TOOLS = 1024  #: Tools
_NAME = re.compile(NAME_CHARACTER + "{1,128}")


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    harmless = frozenset({"cache_control"})

    type: OrEmpty[Literal["function"]] = None
    function: Function

    def for_template(self) -> dict[str, Any]:
        given = {name: getattr(self.function, name) for name in ("name", "description", "parameters")}
        return {"type": "function", "function": {name: value for name, value in given.items() if value is not None}}


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolChoice(Body):
    type: OrEmpty[Literal["function", "allowed_tools"]] = None
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


@dataclass(frozen=True)
class Offer:
    """The calls that a reply may make."""

    functions: dict[int, Function]  # by place in `tools`
    forced: bool = False
    single: bool = False
    narrowed: bool = False  # the prompt shows other tools too

    @property
    def needs_grammar(self) -> bool:
        return self.forced or self.single or self.narrowed or any(each.strict for each in self.functions.values())


def offer_of(tools: list[Tool], choice: str | ToolChoice | None, parallel: bool) -> Offer | None:
    """None if the reply is to make no call."""
    places = _places(tools)
    mode, names, field = choice or "auto", list(places), "tool_choice"
    if isinstance(choice, ToolChoice):
        if choice.type == "allowed_tools" and choice.allowed_tools:
            mode, names = choice.allowed_tools.mode, [each.function.name for each in choice.allowed_tools.tools]
            field = "tool_choice.allowed_tools.tools"
        elif choice.type != "allowed_tools" and choice.function:
            mode, names, parallel, field = "required", [choice.function.name], False, "tool_choice.function.name"
        else:
            raise RequestError(f"tool_choice.{choice.type or 'function'}", "is required")
    for name in names:
        if name not in places:
            raise RequestError(field, f"names {name[:128]!r}, which is not in tools")
    if mode == "required" and not names:
        raise RequestError(field, "requires a call, but offers no tool")
    if mode == "none" or not names:
        return None
    functions = {places[name]: tools[places[name]].function for name in names}
    return Offer(functions, mode == "required", not parallel, len(functions) < len(tools))


def _places(tools: list[Tool]) -> dict[str, int]:
    if len(tools) > MAX_TOOLS:
        raise RequestError("tools", f"has {len(tools)} entries; the limit is {MAX_TOOLS}")
    places: dict[str, int] = {}
    for index, tool in enumerate(tools):
        function, field = tool.function, f"tools[{index}].function"
        if not _NAME.fullmatch(function.name):
            raise RequestError(f"{field}.name", "must be 1 to 128 letters, digits or any of _ - . : /")
        if places.setdefault(function.name, index) != index:
            raise RequestError(f"{field}.name", f"repeats {function.name!r}")
        if (function.parameters or {}).get("type", "object") != "object":
            raise RequestError(f"{field}.parameters", "must be a schema of type object")
    return places
