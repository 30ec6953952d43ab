"""A shape is a set of subschemas that all apply to one value, with references followed and branches chosen."""

import json
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

from engine.grammar import regex
from engine.grammar.automaton import Automaton, Search, intersection, searches
from engine.grammar.errors import GrammarError
from engine.grammar.schema.document import MOST_COUNT, TYPES, Schema
from engine.grammar.schema.formats import FORMATS, INTEGER_BITS, SHORT_FORMATS
from engine.grammar.schema.numbers import inclusive

Schemas = tuple[Schema, ...]  # all of them apply; none at all allows any value

_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    kinds = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return kinds[type(value)]


def identity(value: Any) -> Any:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return "array", tuple(map(identity, value))
    if isinstance(value, dict):
        return "object", frozenset((name, identity(each)) for name, each in value.items())
    return type_of(value), value


@dataclass(frozen=True)
class Shape:
    parts: Schemas = ()
    also_required: tuple[str, ...] = ()  # written even if optional, to tell the branches of a oneOf apart

    def having(self, *keywords: str) -> list[tuple[Schema, str]]:
        return [(part, keyword) for part in self.parts for keyword in keywords if keyword in part.keywords]

    def given(self, keyword: str) -> list[Any]:
        return [part.keywords[keyword] for part, _ in self.having(keyword)]

    def limits(self, noun: str) -> tuple[int, int | None]:
        """Of "Length", "Items" or "Properties". No reply reaches a maximum above MOST_COUNT, so that is lowered."""
        most = min(self.given(f"max{noun}"), default=None)
        return int(max(self.given(f"min{noun}"), default=0)), None if most is None else min(int(most), MOST_COUNT)

    @cached_property
    def types(self) -> frozenset[str]:
        types = set(TYPES)
        for given in self.given("type"):
            named = {given} if isinstance(given, str) else set(given)
            types &= named | ({"integer"} if "number" in named else set())
        return frozenset(types)

    @cached_property
    def listed(self) -> dict[Any, Any] | None:
        """By identity, the values of the right type that every enum and const allows. None if there is no list."""
        lists = [*self.given("enum"), *([value] for value in self.given("const"))]
        if not lists:
            return None
        first, *others = ({identity(value): value for value in each} for each in lists)
        allowed = [key for key in first if key[0] in self.types and all(key in other for other in others)]
        return {key: first[key] for key in allowed}

    def bounds(self, whole: bool) -> tuple[Fraction | None, Fraction | None]:
        found: dict[int, list[Fraction]] = {1: [], -1: []}
        for part, keyword in self.having(*_INWARD):
            inward = _INWARD[keyword]
            found[inward].append(inclusive(part.keywords[keyword], keyword.startswith("exclusive"), inward, whole))
        for bits in (INTEGER_BITS[name] for name in self.given("format") if name in INTEGER_BITS):
            found[1].append(Fraction(-(2 ** (bits - 1))))
            found[-1].append(Fraction(2 ** (bits - 1) - 1))
        return max(found[1], default=None), min(found[-1], default=None)

    @cached_property
    def patterns(self) -> tuple[str, ...]:
        return *self.given("pattern"), *(f"^({FORMATS[name]})$" for name in self.given("format") if name in FORMATS)

    def strings(self, *further: Search) -> Automaton:
        """The strings that it allows."""
        patterns, (least, most) = self.patterns, self.limits("Length")
        for length, short in (SHORT_FORMATS[name] for name in self.given("format") if name in SHORT_FORMATS):
            if most is not None and most >= length:
                patterns, most = (*patterns, f"^{short}$"), None
        try:
            found = [search for pattern in patterns for search in searches(regex.read(pattern))]
            return intersection([*found, *further], least, most)
        except GrammarError as error:
            if not (causes := self.having("pattern", "format", "minLength", "maxLength")):
                raise
            raise causes[0][0].refusal(" with ".join(keyword for _, keyword in causes), str(error)) from None

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys([*(name for names in self.given("required") for name in names), *self.also_required])

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that it names, in the order in which they are written."""
        return dict.fromkeys([*(name for each in self.given("properties") for name in each), *self.required])

    @property
    def open(self) -> bool:
        """Whether other properties are written. Beside `properties`, only if the schema asks for them."""
        extra = self.given("additionalProperties")
        return False not in extra and bool(extra or not self.given("properties"))

    def member(self, name: str | None) -> Schemas:
        """What a property must match. None stands for any that no part names."""
        return tuple(
            part.child("properties", name)
            if name is not None and name in part.keywords.get("properties", ())
            else part.child("additionalProperties")
            for part in self.parts
            if name in part.keywords.get("properties", ()) or "additionalProperties" in part.keywords
        )

    @property
    def prefix_length(self) -> int:
        lists = [*self.given("prefixItems"), *self.given("items")]
        return max((len(each) for each in lists if isinstance(each, list)), default=0)

    def item(self, index: int) -> Schemas:
        found = []
        for part in self.parts:
            before_2020 = isinstance(part.keywords.get("items"), list)
            prefix, rest = ("items", "additionalItems") if before_2020 else ("prefixItems", "items")
            if before_2020 and "prefixItems" in part.keywords:
                raise part.refusal("items", "must be one schema beside prefixItems")
            if index < len(part.keywords.get(prefix, ())):
                found.append(part.child(prefix, index))
            elif rest in part.keywords:
                found.append(part.child(rest))
        return tuple(found)

    def requiring(self, names: list[str]) -> "Shape":
        return replace(self, also_required=tuple(dict.fromkeys([*self.also_required, *names])))

    def allows(self, value: Any) -> bool:
        """Whether it allows this string, number, boolean or null."""
        kind = type_of(value)
        if kind not in self.types or (self.listed is not None and identity(value) not in self.listed):
            return False
        if kind == "string":
            least, most = self.limits("Length")
            fits = least <= len(value) and (most is None or len(value) <= most)
            return fits and (not self.patterns or self._strings.accepts(value))
        if kind in ("integer", "number"):
            low, high = self.bounds(whole=kind == "integer")
            number = Fraction(json.dumps(value))
            return (low is None or low <= number) and (high is None or number <= high)
        return True

    @cached_property
    def _strings(self) -> Automaton:
        return self.strings()
