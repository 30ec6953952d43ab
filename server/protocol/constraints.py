"""The fields that constrain a reply's text. A worker compiles the grammar, and refuses one that it cannot enforce."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from engine.errors import RequestError
from engine.request import Grammar
from server.limits import MAX_GRAMMAR_CHARACTERS
from server.protocol.body import Body, Items, OrEmpty

ANY_OBJECT = {"type": "object"}
_ESCAPES = {ord(each): "\\" + each for each in r"\.^$*+?()[]{}|"}


@dataclass(frozen=True)
class Constraint:
    field: str  # as the client spelled it
    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    source: str | dict[str, Any]
    marker_ids: tuple[int, ...] = ()

    def grammar(self, end_token_ids: tuple[int, ...]) -> Grammar:
        source = self.source if isinstance(self.source, str) else msgspec.json.encode(self.source).decode()
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(self.field, f"has {len(source)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        if not end_token_ids:
            raise RequestError(self.field, "needs stop_token_ids to end on, since the model has no EOS token")
        return Grammar(self.kind, source, end_token_ids, self.marker_ids)


class NamedSchema(Body):
    harmless = frozenset({"name", "description", "strict"})  # every schema is enforced strictly

    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: OrEmpty[Literal["text", "json_object", "json_schema", "structural_tag"]] = None
    json_schema: NamedSchema | None = None
    # A structural tag has a format, or in its older form the other three.
    format: dict[str, Any] | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    at_least_one: bool | None = None

    def constraint(self) -> Constraint | None:
        given = {name: value for name, value in self.__dict__.items() if value and name != "type"}
        for name in given:
            if self.type != (needed := "json_schema" if name == "json_schema" else "structural_tag"):
                raise RequestError(f"response_format.{name}", f"needs the type to be {needed}")
        if self.type == "json_object":
            return Constraint("response_format", "json_schema", ANY_OBJECT)
        if self.type == "structural_tag":
            return Constraint("response_format", "structural_tag", given)
        if self.type != "json_schema":
            return None
        if self.json_schema is None or self.json_schema.definition is None:
            raise RequestError("response_format.json_schema.schema", "is required")
        return Constraint("response_format", "json_schema", self.json_schema.definition)


class StructuredOutputs(Body):
    """vLLM's. Its older releases have the first four as fields of the request, with `guided_` before their names."""

    lacking = dict.fromkeys(("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"), ())

    definition: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None

    def constraints(self) -> list[Constraint]:
        prefix = "structured_outputs."
        given = _of_vllm(prefix, self.definition, self.regex, self.choice, self.grammar)
        if self.json_object:
            given.append(Constraint(f"{prefix}json_object", "json_schema", ANY_OBJECT))
        if self.structural_tag:
            given.append(Constraint(f"{prefix}structural_tag", "structural_tag", self.structural_tag))
        return given


class ConstraintFields(Body):
    """Those that every API has. Each adds its own."""

    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: StructuredOutputs | None = None

    def constraints(self) -> list[Constraint]:
        """Those that were given."""
        given = [Constraint("regex", "regex", self.regex)] if self.regex else []
        if self.ebnf:
            given.append(Constraint("ebnf", "ebnf", self.ebnf))
        return given + (self.structured_outputs.constraints() if self.structured_outputs else [])


class OpenAIConstraintFields(ConstraintFields):
    response_format: ResponseFormat | None = None
    json_schema: OrEmpty[str] = None  # SGLang's
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        format = self.response_format.constraint() if self.response_format else None
        schema = Constraint("json_schema", "json_schema", self.json_schema) if self.json_schema else None
        guided = _of_vllm("guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        return [*filter(None, (format, schema)), *guided, *super().constraints()]


def _of_vllm(
    prefix: str, schema: str | dict[str, Any] | None, regex: str | None, choice: list[str] | None, grammar: str | None
) -> list[Constraint]:
    """Those that were given, of vLLM's four kinds."""
    if schema is None and not (regex or choice or grammar):
        return []
    # `re.escape` also escapes spaces and line ends, which other dialects refuse.
    one_of = choice and "(" + "|".join(text.translate(_ESCAPES) for text in choice) + ")"
    every = [
        Constraint(f"{prefix}json", "json_schema", "" if schema is None else schema),
        Constraint(f"{prefix}regex", "regex", regex or ""),
        Constraint(f"{prefix}choice", "regex", one_of or ""),
        Constraint(f"{prefix}grammar", "ebnf", grammar or ""),
    ]
    return [each for each in every if each.source != ""]
