"""Tools as Responses declares them. To the model, each is a function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from engine.errors import RequestError
from server.protocol.body import Body, Items, Name
from server.tools import fields

_CALLABLE = ("function", "custom", "tool_search")
_TOP_NAMESPACE = "functions"  # where tools are that name no other


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class Member(Body):
    harmless = frozenset({"defer_loading", "output_schema", "allowed_callers"})

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    execution: Literal["client", "server"] | None = None
    external_web_access: bool | None = None

    @property
    def is_callable(self) -> bool:
        return self.type in _CALLABLE and (self.type != "tool_search" or self.execution == "client")

    def refuse_unsupported(self, path: str = "") -> None:
        if self.is_callable or self.type == "namespace":  # any other is refused as a whole, by `Toolbox`
            super().refuse_unsupported(path)


class Declared(Member):
    tools: Items[Member] | None = None  # of a namespace


class Named(Body):
    type: str
    name: Name | None = None
    namespace: str | None = None

    def function(self, place: str) -> fields.Function:
        if self.type not in _CALLABLE:
            raise _hosted(place, self.type)
        return fields.Function(name=full_name(self.namespace, _name(self, place)))


class Chosen(Named):
    mode: Literal["auto", "required"] | None = None
    tools: Items[Named] | None = None

    def for_chat(self) -> fields.ToolChoice:
        if self.type != "allowed_tools":
            return fields.ToolChoice(function=self.function("tool_choice"))
        functions = (each.function(f"tool_choice.tools[{index}]") for index, each in enumerate(self.tools or ()))
        allowed = fields.AllowedTools(mode=self.mode or "auto", tools=[fields.Tool(function=it) for it in functions])
        return fields.ToolChoice(type="allowed_tools", allowed_tools=allowed)


@dataclass(frozen=True)
class Offered:
    tool: Member
    namespace: Declared | None
    place: str

    def for_chat(self, name: str) -> fields.Tool:
        tool, parameters, strict = self.tool, self.tool.parameters, self.tool.strict
        group = self.namespace  # is described once, with its first tool
        texts = [group.description if group and group.tools and group.tools[0] is tool else None, tool.description]
        if tool.type == "custom":
            text = {"type": "string"}
            if (format := tool.format) and format.definition:
                texts.append(f"The input must follow this {format.syntax} grammar:\n{format.definition}")
                if strict := format.syntax == "regex":
                    text["pattern"] = f"^(?:{format.definition})$"
            parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
            parameters["additionalProperties"] = False
        description = "\n\n".join(filter(None, texts)) or tool.description
        function = fields.Function(name=name, description=description, parameters=parameters, strict=strict)
        return fields.Tool(function=function)


class Toolbox:
    """A request's tools, by the names that the model sees."""

    def __init__(self, from_codex: bool) -> None:
        self.offered: dict[str, Offered] = {}
        self._from_codex = from_codex

    def add(self, tools: Iterable[Declared], field: str) -> list[str]:
        """Gives their names. A tool replaces its namesake from an earlier list."""
        added: dict[str, Offered] = {}
        for each in self._flattened(tools, field):
            if not each.tool.is_callable:
                raise _hosted(each.place, each.tool.type)
            name = full_name(each.namespace.name if each.namespace else None, _name(each.tool, each.place))
            if added.setdefault(name, each) is not each:
                raise RequestError(f"{each.place}.name", f"repeats {name[:128]!r}")
            if len(added) > fields.MAX_TOOLS:
                raise RequestError(field, f"has more entries than the limit of {fields.MAX_TOOLS}")
        self.offered |= added
        return list(added)

    def for_chat(self) -> list[fields.Tool]:
        return [each.for_chat(name) for name, each in self.offered.items()]

    def spelling(self) -> dict[str, str]:
        return {
            f"tools[{index}].function.{chats}": f"{each.place}.{ours}"
            for index, each in enumerate(self.offered.values())
            for chats, ours in (
                ("name", "name"),
                ("parameters", "format" if each.tool.type == "custom" else "parameters"),
            )
        }

    def _flattened(self, tools: Iterable[Declared], field: str) -> Iterator[Offered]:
        for index, tool in enumerate(tools):
            place = f"{field}[{index}]"
            if tool.type == "namespace":
                _name(tool, place)
                yield from (Offered(each, tool, f"{place}.tools[{at}]") for at, each in enumerate(tool.tools or ()))
            # Codex CLI offers a search to every server unasked, and works without it.
            elif not (tool.type == "web_search" and (self._from_codex or tool.external_web_access is False)):
                yield Offered(tool, None, place)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace and namespace != _TOP_NAMESPACE else name


def _name(tool: Member | Named, place: str) -> str:
    if tool.type == "tool_search":
        return tool.type
    if not tool.name:
        raise RequestError(f"{place}.name", "is required")
    return tool.name


def _hosted(place: str, type: str) -> RequestError:
    return RequestError(f"{place}.type", f"{type[:64]!r} is not supported: declare a function or a custom tool")
