"""Reads the subschemas of any draft, with every combinator rewritten as all, any or none of some others."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from engine.grammar.errors import GrammarError

_TYPE = StrEnum("_TYPE", "null boolean integer number string array object any")
_COUNT = Annotated[float, Meta(ge=0, multiple_of=1)]
_SINGLE = ("not", "if", "then", "else", "items", "contains", "propertyNames", "additionalProperties", "additionalItems")
_LISTS, _MAPS = ("allOf", "anyOf", "oneOf", "prefixItems"), ("properties", "patternProperties")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
_EVALUATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains"}
_FORMS: dict[str, Any] = {  # any other key is an annotation
    "type": _TYPE | list[_TYPE],
    "required": list[str] | bool,
    "uniqueItems": bool,
    "enum": list,
    "minimum": float,
    "maximum": float,
    "multipleOf": Annotated[float, Meta(gt=0)],
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), float | bool),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _COUNT),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*_SINGLE, *_UNEVALUATED, "const"), Any),
    **dict.fromkeys(_LISTS, list),
    **dict.fromkeys((*_MAPS, "dependencies", "dependentRequired", "dependentSchemas"), dict),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"), None),
}


class Unenforceable(GrammarError):
    def __init__(self, schema: "Schema", keyword: str, problem: str = "cannot be enforced") -> None:
        self.schema, self.keyword = schema.cause or (schema, keyword)
        super().__init__(f"{self.keyword} at {ascii(self.schema.place[-200:])[1:-1]} {problem}")


@dataclass(eq=False, repr=False)
class Schema:
    """One subschema. A document has one object for each, so identity compares them."""

    given: Any
    place: str
    resolvers: tuple[Any, Any]  # its own and the root's
    known: dict[int, "Schema"]
    cause: "tuple[Schema, str] | None" = None  # if we wrote it, the keyword that it stands for

    @classmethod
    def root(cls, given: Any, place: str) -> "Schema":
        if not isinstance(given, dict | bool):
            raise GrammarError(f"the schema at {place} must be a JSON object")
        resource = _draft(given).create_resource(given)
        resolver = Registry[Any]().with_resource(_id(given), resource).resolver(_id(given))
        return cls(given, place, (resolver, resolver), {})

    def derive(self, keyword: str, given: Any) -> "Schema":
        cause = self.cause or (self, keyword)
        return given if isinstance(given, Schema) else Schema(given, self.place, self.resolvers, self.known, cause)

    def _child(self, given: Any, keyword: str, *steps: object) -> "Schema":
        if isinstance(given, Schema):
            return given
        if not isinstance(given, dict | bool):
            raise Unenforceable(self, keyword, "must hold schemas")
        place = "/".join([self.place, keyword, *(str(step).replace("~", "~0").replace("/", "~1") for step in steps)])
        resolver, root = self.resolvers
        try:
            if _id(given):
                resolver = resolver.in_subresource(_draft(root.lookup("#").contents).create_resource(given))
        except (AttributeError, ValueError, Unresolvable):
            raise Unenforceable(self, keyword, "holds a schema whose id is no URI") from None
        return self.known.setdefault(id(given), Schema(given, place, (resolver, root), self.known, self.cause))

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """In 2020-12's words. A schema that we wrote may also have kinds, notEnum, notPattern and noneOf."""
        given = self.given if isinstance(self.given, dict) else {} if self.given else {"enum": []}
        found = {name: self._read(name, value) for name, value in given.items() if self.cause or name in _FORMS}
        if isinstance(found.get("items"), list):
            if "prefixItems" in found:
                raise Unenforceable(self, "items", "must be one schema beside prefixItems")
            found["prefixItems"] = found.pop("items")
            found |= {"items": found["additionalItems"]} if "additionalItems" in found else {}
        for keyword, plain in _UNEVALUATED.items():
            if (
                given.get(keyword, True) not in (True, {})
                and found.setdefault(plain, found[keyword]) is found[keyword]
                and _EVALUATORS & found.keys()
            ):
                raise Unenforceable(self, keyword, "cannot be enforced beside a combinator or $ref")
        for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):  # draft 4's flags
            if isinstance(found.get(exclusive), bool) and found.pop(exclusive) and bound in found:
                found[exclusive] = found.pop(bound)
        members = given.get("properties", {}).items()  # in draft 3, each says whether it is required
        marked = [name for name, each in members if isinstance(each, dict) and each.get("required") is True]
        required = marked + (names if isinstance(names := found.pop("required", []), list) else [])
        return found | {"required": required} if required else found

    @cached_property
    def standalone(self) -> str | None:
        """Its text without annotations, if it means the same in any document."""
        if self.cause or not isinstance(self.given, dict) or "properties" in self.given:  # those seldom recur
            return None
        return None if "$ref" in (text := repr({k: v for k, v in self.given.items() if k in _FORMS})) else text

    def _read(self, keyword: str, value: Any) -> Any:
        try:
            convert(value, Any if self.cause else _FORMS[keyword])
        except ValidationError as error:
            raise Unenforceable(self, keyword, *[f"is malformed: {error}"] * bool(_FORMS[keyword])) from None
        if keyword in _MAPS:
            return {name: self._child(each, keyword, name) for name, each in value.items()}
        if keyword in _LISTS or (keyword == "items" and isinstance(value, list)):
            return [self._child(each, keyword, index) for index, each in enumerate(value)]
        return self._child(value, keyword) if keyword in _SINGLE or keyword in _UNEVALUATED else value

    @cached_property
    def steps(self) -> list[tuple[str, str, list["Schema"]]]:
        """In the order of its keywords, which decides that of the properties. "own" stands for the other keywords."""
        steps: list[tuple[str, str, list[Schema]]] = []
        for keyword, value in self.keywords.items():
            if keyword in ("$ref", "allOf"):
                steps.append(("all", keyword, value if keyword == "allOf" else [self._referred(value)]))
            elif keyword in ("not", "noneOf"):
                steps.append(("none", keyword, value if keyword == "noneOf" else [value]))
            for choice in self._choices(keyword, value):
                steps.append(("any", keyword, [self.derive(keyword, each) for each in choice]))
        if self.keywords.keys() - {"$ref", "allOf", "anyOf"}:
            order = [*self.keywords]
            before = order[: order.index("properties")] if "properties" in order else []
            steps.insert(sum(step[1] in before for step in steps), ("own", "", []))
        return steps

    def _choices(self, keyword: str, value: Any) -> list[list[Any]]:
        if keyword == "anyOf" or (keyword == "oneOf" and _distinct_constants(value)):
            return [value]
        if keyword == "oneOf":
            return [[{"allOf": [each], "noneOf": value[:at] + value[at + 1 :]} for at, each in enumerate(value)]]
        if keyword == "if":
            then, otherwise = (self.keywords.get(name, True) for name in ("then", "else"))
            return [[{"allOf": [value, then]}, {"allOf": [otherwise], "not": value}]]
        if keyword.startswith("dependen"):
            return [[{"properties": {name: False}}, self._needing(keyword, name, it)] for name, it in value.items()]
        values = value if keyword == "enum" else [value] * (keyword == "const")
        containers = [_exactly(each) for each in values if isinstance(each, dict | list)]
        return [[{"enum": [it for it in values if not isinstance(it, dict | list)]}, *containers]] * bool(containers)

    def _needing(self, keyword: str, name: str, need: Any) -> dict[str, Any]:
        need = self._read("required", need) if isinstance(need, list) else self._child(need, keyword, name)
        return {"type": "object", "required": [name], "allOf": [{"required": need} if isinstance(need, list) else need]}

    def _referred(self, reference: str) -> "Schema":
        for resolver in self.resolvers:  # many schemas give their parts ids, and still mean the root by #
            with suppress(Unresolvable, AttributeError, TypeError, ValueError):
                if isinstance((found := resolver.lookup(reference)).contents, dict | bool):
                    place = self.place.partition("#")[0] * reference.startswith("#") + reference
                    referred = Schema(found.contents, place, (found.resolver, self.resolvers[1]), self.known)
                    return self.known.setdefault(id(found.contents), referred)
        raise Unenforceable(self, "$ref", "points to no schema in this document")


def _draft(root: Any) -> Any:
    return specification_with(str(root.get("$schema")) if isinstance(root, dict) else "", default=DRAFT202012)


def _id(given: Any) -> str:
    name = given.get("$id", given.get("id")) if isinstance(given, dict) else None
    return name.partition("#")[0] if isinstance(name, str) else ""


def _distinct_constants(branches: list[Schema]) -> bool:
    """Comparing each with each would be slow for a long list of titled values."""
    values = [value for each in branches for value in each.keywords.get("enum", [each.keywords.get("const", [])])]
    return not any(isinstance(value, dict | list) for value in values) and len(set(values)) == len(values)


def _exactly(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
