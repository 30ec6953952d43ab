"""Rules for the values of a schema."""

import json
from collections import defaultdict
from typing import Any

from llguidance import LLMatcher

from engine.grammar.lark import NOTHING, Alternative, Lark, accepts, counts, is_empty, literal
from engine.grammar.notation import Notation
from engine.grammar.schema.branches import Branches
from engine.grammar.schema.document import Schema, Unenforceable
from engine.grammar.schema.formats import FORMATS
from engine.grammar.schema.scalars import bounds
from engine.grammar.schema.shape import Schemas, Shape, searched
from engine.grammar.schema.syntax import GAP, JsonSyntax, NotationSyntax

_IMPLYING = {
    "object": {"properties", "patternProperties", "additionalProperties", "required", "propertyNames"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength"},
    **{kind: {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"} for kind in ("integer", "fraction")},
}


def schema_rule(
    lark: Lark,
    schema: Any,
    place: str,
    lenient: bool,
    closed: bool,
    notation: Notation | None = None,
    types: dict[str, list[str]] | None = None,
) -> str:
    """If `lenient`, a keyword that cannot be enforced is taken out of the schema, and the others are enforced.

    If `closed`, a value has only the properties and the type that its schema speaks of. Models invent others.
    With a `notation`, it is an object. If its strings have no quotes, `types` are what each property is read by, with
    those of the unnamed under "".
    """
    while True:
        try:
            return _Values(lark, closed, notation, types or {}).root(Schema.root(schema, place))
        except Unenforceable as error:
            lark.drafts.clear()
            *_, keyword = error.keyword.replace(" with type", "").split(" with ")  # of several that contradict
            if not lenient or not isinstance(given := error.schema.given, dict) or keyword not in given:
                raise
            dropped = given.pop(keyword)
            if keyword == "oneOf":
                given.setdefault("anyOf", dropped)
            elif keyword in ("patternProperties", "prefixItems"):  # or what it covered would fall to the rest's schema
                given["items" if keyword == "prefixItems" else "additionalProperties"] = True


def _meant(shape: Shape) -> frozenset[str]:
    """A value under {"properties": ...} could also be 7, but nobody means that."""
    used = {keyword for part in shape.parts if not part.cause for keyword in part.keywords}
    implied = {kind for kind, keywords in _IMPLYING.items() if used & keywords}
    implied |= {"string" for name in shape.given("format") if name in FORMATS}
    return shape.kinds if shape.having("type") or shape.listed else shape.kinds & implied or shape.kinds


class _Values:
    def __init__(self, lark: Lark, closed: bool, notation: Notation | None, types: dict[str, list[str]]) -> None:
        self._lark, self._closed, self._shapes, self._types = lark, closed, Branches().shapes, types
        self._outermost = NotationSyntax(lark, notation) if notation else None
        self._nested = notation if notation and notation.quote else None
        self._syntax = NotationSyntax(lark, self._nested) if self._nested else JsonSyntax(lark)
        self._marks = [lark.define(f"/{each}/") for each in (rf"\[{GAP}", rf"{GAP}\]", f",{GAP}")]
        self._rules: dict[Schemas, str] = {}
        self._unwritten: list[Schemas] = []

    def root(self, root: Schema) -> str:
        if self._outermost:
            objects = (shape for shape in self._shapes((root,)) if "object" in shape.kinds)
            rule = self._lark.draft(each for shape in objects for each in self._object(shape, self._outermost))
        else:
            rule = self._rules[root,] = self._lark.draft()
            self._unwritten.append((root,))
        rules: dict[tuple[Schemas, str], str] = {}
        for schemas in self._unwritten:  # it grows, and schemas may refer to themselves
            for shape in self._shapes(schemas):
                for kind in self._kinds(shape):
                    if (shape.parts, kind) not in rules:  # many references lead to one shape
                        rules[shape.parts, kind] = self._lark.draft(self._of(shape, kind))
                    self._lark.drafts[self._rules[schemas]].append([rules[shape.parts, kind]])
        if rule in (finishing := self._lark.commit()):
            done = {self._key(schemas): name for schemas, name in self._rules.items() if name in finishing}
            self._lark.shared |= {key: name for key, name in done.items() if key}
            return rule
        # `false` is meant to allow nothing. Of the others, the innermost is the likeliest cause.
        stuck = [part for parts, name in self._rules.items() if name not in finishing for part in parts]
        *_, culprit = root, *(part for part in stuck if part.given and part.keywords.keys() - {"$ref"})
        raise Unenforceable(culprit, " with ".join(culprit.keywords) or "the schema", "allows no value")

    def _kinds(self, shape: Shape) -> list[str]:
        return sorted(_meant(shape) if self._closed else shape.kinds)

    def _key(self, schemas: Schemas) -> object:
        return (self._closed, self._nested, text) if len(schemas) == 1 and (text := schemas[0].standalone) else None

    def _value(self, schemas: Schemas) -> str:
        if shared := self._lark.shared.get(self._key(schemas)):
            return shared
        if (schemas := tuple(dict.fromkeys(schemas))) not in self._rules:
            self._rules[schemas] = self._lark.draft()
            self._unwritten.append(schemas)
        return self._rules[schemas]

    def _member(self, syntax: JsonSyntax, name: str, schemas: Schemas) -> Alternative:
        """Its value, and what follows that."""
        if not (isinstance(syntax, NotationSyntax) and syntax.notation.after_value):
            return [self._value(schemas)]
        types, end = self._types.get(name, self._types.get("", ["string"])), literal(syntax.notation.after_value)
        every = [(shape, kind) for shape in self._shapes(schemas) for kind in self._kinds(shape)]
        if (notation := syntax.notation).before_string:  # so no string is taken for another type
            texts = [(shape, kind) for shape, kind in every if kind == "string"]
            marked = (notation.before_string, texts), (notation.before_other, [it for it in every if it[1] != "string"])
            ways = [[literal(mark), *each] for mark, kinds in marked for each in self._unquoted(syntax, kinds, [])]
            return [self._lark.draft(ways)]
        read = [(shape, kind) for shape, kind in every if kind.replace("fraction", "number") in types]
        if read == every and not {"string", "boolean", "null"}.intersection(types):
            return [self._value(schemas), end]  # plain JSON, whose rule other schemas can share
        options = self._unquoted(syntax, read, types)
        return options[0] if len(options) == 1 else [self._lark.draft(options)]

    def _unquoted(self, syntax: NotationSyntax, kinds: list[tuple[Shape, str]], types: list[str]) -> list[Alternative]:
        options: list[Alternative] = []
        for shape, kind in kinds:
            if kind in ("object", "array") or (kind in ("integer", "fraction") and shape.having("multipleOf")):
                options += [[*each, literal(syntax.notation.after_value)] for each in self._of(shape, kind)]
            elif terminal := syntax.with_end(shape, kind, types):
                options.append([self._lark.define(terminal)])
        return options

    def _of(self, shape: Shape, kind: str) -> list[Alternative]:
        if kind in ("object", "array"):
            return self._object(shape, self._syntax) if kind == "object" else self._array(shape)
        if kind in ("integer", "fraction") and shape.having("multipleOf") and shape.listed is None:
            return self._multiples(shape, kind)
        return [[self._lark.define(terminal)]] if (terminal := self._syntax.scalar(shape, kind)) else []

    def _multiples(self, shape: Shape, kind: str) -> list[Alternative]:
        """Only llguidance's own reader of schemas can divide. It keeps bounds as floats."""
        parts = [{"multipleOf": each} for each in shape.given("multipleOf")]
        for keyword, bound in bounds(shape, True):
            parts.append({keyword: min(float(bound), 1e15) if "aximum" in keyword else max(float(bound), -1e15)})
        parts.append({"type": kind.replace("fraction", "number")})
        schema = {"allOf": parts, "x-guidance": {"whitespace_flexible": False}}
        problem = LLMatcher.validate_grammar(f"start: {(body := f'%json {json.dumps(schema)}')}")
        if (problem and "Unsatisfiable" not in problem) or shape.having("notEnum") or "integer" not in shape.kinds:
            raise Unenforceable(shape.having("multipleOf")[0], "multipleOf")
        return [] if problem else [[self._lark.define(body, "r")]]

    def _array(self, shape: Shape) -> list[Alternative]:
        opener, closer, comma = self._marks
        least, most = shape.limits("Items")
        for part in shape.having("contains"):
            raise Unenforceable(part, "contains")
        found, begun = [[opener, closer]] * (least == 0), [opener]
        if any(shape.given("uniqueItems")) and most not in (0, 1):
            return found + [[opener, each, closer] for each in self._distinct(shape, comma)]
        prefix = max([1, *map(len, shape.given("prefixItems"))])
        for index in range(prefix if most is None else min(prefix, most)):
            begun = [self._lark.draft([[*begun, *[comma] * bool(index), self._value(shape.item(index))]])]
            found += [[*begun, closer]] * (index + 1 >= least)
        if most is None or most > prefix:
            further = self._lark.draft([[comma, self._value(shape.item(prefix))]])
            found.append([*begun, further + counts(max(1, least - prefix), most and most - prefix), closer])
        return found

    def _distinct(self, shape: Shape, comma: str) -> list[str]:
        """Items from a list, none twice. The rule's parameter has a bit for each that has been written."""
        items, (least, most) = self._shapes(shape.item(0)), shape.limits("Items")
        options = [(each, kind) for each in items for kind in sorted(each.kinds)]
        listed = {text: None for each in items for text in each.listed or ()}
        endless = any(each.listed is None or kind in ("array", "object") for each, kind in options)
        if endless or len(listed) > 64 or shape.having("prefixItems"):
            culprit = next(part for part in shape.having("uniqueItems") if part.keywords["uniqueItems"])
            raise Unenforceable(culprit, "uniqueItems", "can be enforced only on items from an enum of up to 64 values")
        terminal = " | ".join(filter(None, (self._syntax.scalar(*each) for each in options))) or NOTHING
        texts = [literal(text) for text in map(self._syntax.constant, listed) if accepts(terminal, text)]
        rest, room = f"rest{len(self._lark.lines)}", f"bit_count_le(_, {min(most or 64, 64) - 1})"
        further = [f"{comma} {it} {rest}::set_bit({n}) %if and(bit_clear({n}), {room})" for n, it in enumerate(texts)]
        if len(texts) < max(least, 1):
            return []
        self._lark.lines.append(f'{rest}::_: "" %if bit_count_ge(_, {least}) | {" | ".join(further)}')
        return [self._lark.define(" | ".join(f"{it} {rest}::{1 << at:#x}" for at, it in enumerate(texts)), "r")]

    def _object(self, shape: Shape, syntax: JsonSyntax) -> list[Alternative]:
        """Named properties come in the schema's order, and then any others."""
        opener, closer, comma = syntax.opener, syntax.closer, syntax.comma
        (least, most), draft = shape.limits("Properties"), self._lark.draft
        key = syntax.keys([it for it in self._shapes(tuple(shape.given("propertyNames"))) if "string" in it.kinds])
        begun: dict[int, Alternative] = {0: opener}  # by how many members it has, as far as that matters
        for name in syntax.names(shape):
            after = defaultdict(list, {count: [each] for count, each in begun.items() if name not in shape.required})
            member = [*syntax.key(literal(syntax.spelled(name))), *self._member(syntax, name, shape.member(name))]
            for count, each in begun.items() if accepts(key, syntax.spelled(name)) else ():
                if count != most:
                    after[min(count + 1, most or least or 1)].append(each + comma * bool(count) + member)
            begun = {count: [draft(options)] for count, options in after.items()}
        found = [each + closer for count, each in begun.items() if count >= least]
        if isinstance(syntax, NotationSyntax) and syntax.notation.empty and 0 in begun and not least:
            found.append([*opener, literal(syntax.notation.empty), *closer])
        if most == 0 or not (others := self._others(shape, key, syntax)):
            return found
        if least > len(shape.names) + 1:  # the others may repeat a name, so they count as one
            raise Unenforceable(shape.having("minProperties")[0], "minProperties", "counts unnamed properties")
        other = draft([*syntax.key(f"({key})"), *self._member(syntax, "", schemas)] for key, schemas in others)
        further = draft([[*comma, other]])
        for count, each in begun.items():
            if count != most and count + 1 >= least:
                more = [further + counts(0, most and most - count - 1)] * (count + 1 != most)
                found.append([*each, *comma * bool(count), other, *more, *closer])
        return found

    def _others(self, shape: Shape, key: str, syntax: JsonSyntax) -> list[tuple[str, Schemas]]:
        """Never a named property again: a reader keeps the later value, which its schema has not seen."""
        taken = f" & ~({' | '.join(literal(syntax.spelled(name)) for name in shape.names)})" * bool(shape.names)
        regions: dict[tuple[str, ...], str] = {(): f"({key}){taken}"}  # by the patterns that a name matches
        patterns = {it: part for part in shape.having("patternProperties") for it in part.keywords["patternProperties"]}
        for pattern, part in patterns.items():
            inside, outside = (
                searched(part, "patternProperties", pattern, not it, it, syntax.in_json) for it in (True, False)
            )
            split = {(*matched, pattern): f"{key} & {inside}" for matched, key in regions.items()}
            split |= {matched: f"{key} & {outside}" for matched, key in regions.items()}
            if len(regions := {matched: key for matched, key in split.items() if not is_empty(key)}) > 256:
                raise Unenforceable(part, "patternProperties", "has too many patterns that overlap")
        described = any(not part.cause for part in shape.having("properties"))
        if self._closed and described and not shape.having("additionalProperties"):
            regions.pop((), None)
        members = [(key, shape.member(None, matched)) for matched, key in regions.items()]
        members = [each for each in members if all(it.given is not False for it in each[1])]
        return [each for each in members if not shape.having("propertyNames") or not is_empty(each[0])]
