"""The fields that constrain a reply's text. A worker compiles the grammar, and refuses one that it cannot enforce."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from pydantic import Field

from engine.errors import RequestError
from engine.request import Grammar
from server.limits import MAX_GRAMMAR_CHARACTERS
from server.protocol.body import Body, OrEmpty

ANY_OBJECT = {"type": "object"}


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
