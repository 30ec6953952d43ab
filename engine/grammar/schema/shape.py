"""A shape is some subschemas that all apply to one value, with references followed and branches chosen."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from engine.grammar import regex
from engine.grammar.errors import GrammarError
from engine.grammar.lark import accepts
from engine.grammar.schema.document import Schema, Unenforceable

Schemas = tuple[Schema, ...]  # all of them apply; none at all allows any value

_KIND_OF = {bool: "boolean", int: "integer", float: "fraction", str: "string", list: "array", dict: "object"}
KINDS = frozenset({"null", *_KIND_OF.values()})
COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}


def written(value: Any) -> tuple[str, str]:
    """Its JSON and its kind. A container is only its kind here, since it has been rewritten as a schema too."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    if (kind := _KIND_OF.get(type(value), "null")) in ("array", "object"):
        return kind, kind
    return f"{Decimal(repr(value)):f}" if kind == "fraction" else json.dumps(value, ensure_ascii=False), kind


def searched(
    part: Schema, keyword: str, pattern: str, broad: bool = False, found: bool = True, in_json: bool = True
) -> str:
    """A terminal of the JSON strings, or else the plain texts, in which the pattern is found, or is not."""
    quote = '"\\""' * in_json
    try:
        return f"({quote} {'~' * (not found)}{regex.terminal(pattern, in_json, broad, True)} {quote})"
    except GrammarError as error:
        raise Unenforceable(part, keyword, str(error)) from None


@dataclass(frozen=True)
class Shape:
    parts: Schemas = ()
    rivals: tuple[tuple[Schema, Schema], ...] = ()  # what a value must not match, and the schema that says so

    def having(self, keyword: str) -> list[Schema]:
        return [part for part in self.parts if keyword in part.keywords] if keyword in self._used else []

    def given(self, keyword: str) -> list[Any]:
        return [part.keywords[keyword] for part in self.having(keyword)]

    @cached_property
    def _used(self) -> set[str]:
        return set().union(*(part.keywords for part in self.parts))

    def limits(self, noun: str) -> tuple[int, int | None]:
        """No reply reaches a maximum above MOST_COUNT, so that is lowered."""
        most = min(self.given(f"max{noun}"), default=math.inf)
        least = int(max(self.given(f"min{noun}"), default=0))
        return least, None if most == math.inf else int(min(most, regex.MOST_COUNT))

    @cached_property
    def listed(self) -> dict[str, str] | None:
        """The kind of each value that every enum and const allows, by its JSON. None if there is no list."""
        lists = [dict(map(written, each)) for each in (*self.given("enum"), *([it] for it in self.given("const")))]
        return {text: kind for text, kind in lists[0].items() if all(text in it for it in lists)} if lists else None

    @cached_property
    def kinds(self) -> frozenset[str]:
        kinds = KINDS.intersection(*self.given("kinds"), KINDS if self.listed is None else self.listed.values())
        for types in ({each} if isinstance(each, str) else set(each) for each in self.given("type")):
            kinds &= KINDS if "any" in types else types | {"integer", "fraction"} if "number" in types else types
        limits = {kind: self.limits(noun) for noun, kind in COUNTED.items() if kind in kinds}
        return kinds - {kind for kind, (least, most) in limits.items() if most is not None and least > most}

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.given("required") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that it names, in the order in which they are written."""
        ours_last = sorted(self.having("properties"), key=lambda part: part.cause is not None)
        return dict.fromkeys(name for part in ours_last for name in part.keywords["properties"]) | self.required

    def member(self, name: str | None, matched: tuple[str, ...] = ()) -> Schemas:
        """What a property must match. None stands for an unnamed one that has matched these patterns."""
        found: list[Schema] = []
        for part in self.parts:
            own = [part.keywords["properties"][name]] if name in part.keywords.get("properties", ()) else []
            for pattern, schema in part.keywords.get("patternProperties", {}).items():
                own += [schema] * (pattern in matched if name is None else _matches(part, pattern, name))
            found += own or filter(None, [part.keywords.get("additionalProperties")])
        return tuple(found)

    def item(self, index: int) -> Schemas:
        lists = ([*it.keywords.get("prefixItems", ())[index:], it.keywords.get("items")] for it in self.parts)
        return tuple(each[0] for each in lists if each[0])


def _matches(part: Schema, pattern: str, name: str) -> bool:
    verdicts = {accepts(searched(part, "patternProperties", pattern, it), written(name)[0]) for it in (False, True)}
    if len(verdicts) > 1:
        raise Unenforceable(part, "patternProperties", f"matches {name[:64]!a} in only one of Python and JavaScript")
    return verdicts.pop()
