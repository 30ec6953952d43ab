"""Rules for the values of a schema."""

import re
from typing import Any

from engine.grammar import regex
from engine.grammar.automaton import Search
from engine.grammar.ebnf import Alternative, Rules, literal
from engine.grammar.errors import GrammarError
from engine.grammar.schema.branches import Branches
from engine.grammar.schema.document import TYPES, Document, Schema
from engine.grammar.schema.scalars import Scalars, written
from engine.grammar.schema.shape import Schemas, Shape

MOST_INDENT = 32

_OF_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"),
}
_OPEN_BRACE, _CLOSE_BRACE, _OPEN_BRACKET, _CLOSE_BRACKET, _COMMA, _COLON = map(literal, "{}[],:")
_SPACE = '" "?'
_AFTER_GAP = r'[\[\]{}"\-0-9tfn]'


def schema_to_ebnf(schema: Any, place: str = "#") -> str:
    return _Translation(Document(schema, place).at(())).text()


class _Translation:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._rules = Rules()
        self._scalars = Scalars(self._rules)
        self._branches = Branches()
        self._known: dict[Shape, str] = {}
        self._unwritten: list[Shape] = []
        # Whitespace is a space, or one line break and an indent: enough for any usual layout, and it cannot loop.
        indent = self._rules.add([[]])
        for _ in range(MOST_INDENT):
            indent = self._rules.add([[], [r"[ \t]", indent]], followed_by=_AFTER_GAP)
        self._gap = f'(" " | "\\n" {indent})?'

    def text(self) -> str:
        root = self._value((self._root,))
        while self._unwritten:  # a queue, since schemas may refer to themselves
            shape = self._unwritten.pop()
            self._rules.extend(self._known[shape], self._alternatives(shape))
        if text := self._rules.text(root):
            return text
        finishing = self._rules.finishing()
        culprits = [shape for shape, name in self._known.items() if name not in finishing and shape.parts]
        # `false` is meant to allow nothing. Of the others, the innermost is the likeliest cause.
        parts = [part for shape in culprits for part in shape.parts if part.keywords != {"enum": []}]
        part = parts[-1] if parts else self._root
        raise part.refusal(" with ".join(part.keywords) or "the schema", "allows no value")

    def _value(self, schemas: Schemas) -> str:
        names = []
        for shape in self._branches.shapes(schemas):
            if shape not in self._known:
                self._known[shape] = self._rules.add()
                self._unwritten.append(shape)
            names.append(self._known[shape])
        return names[0] if len(names) == 1 else self._rules.add([name] for name in names)

    def _alternatives(self, shape: Shape) -> list[Alternative]:
        if shape.listed is not None:
            return [[written(value)] for value in self._listed(shape)]
        types = shape.types
        if not shape.having("type"):  # {"properties": ...} also allows 7, but nobody means that
            types = frozenset(kind for kind, keywords in _OF_TYPE.items() if shape.having(*keywords)) or types
        if "number" in types:
            types -= {"integer"}
        return [each for kind in TYPES if kind in types for each in self._of_type(shape, kind)]

    def _listed(self, shape: Shape) -> list[Any]:
        assert shape.listed is not None
        for kind in {"array", "object"} & {kind for kind, _ in shape.listed}:
            for part, keyword in shape.having(*_OF_TYPE[kind]):
                raise part.refusal(keyword, f"cannot be enforced beside an enum or const that holds an {kind}")
        return [value for value in shape.listed.values() if shape.allows(value)]

    def _of_type(self, shape: Shape, kind: str) -> list[Alternative]:
        match kind:
            case "null":
                return [['"null"']]
            case "boolean":
                return [['"true"'], ['"false"']]
            case "string":
                return [[self._scalars.string(shape)]]
            case "array":
                return self._array(shape)
            case "object":
                return self._object(shape)
        return [[self._scalars.number(shape, whole=kind == "integer")]]

    def _array(self, shape: Shape) -> list[Alternative]:
        least, most = shape.limits("Items")
        if most is not None and least > most:
            return []
        found = [[_OPEN_BRACKET, _CLOSE_BRACKET]] * (least == 0)
        if most == 0:
            return found
        leading = max(1, shape.prefix_length if most is None else min(shape.prefix_length, most))
        further = [_COMMA, self._gap, self._value(shape.item(leading))]
        rest = self._rules.repeat(further, max(0, least - leading), None if most is None else most - leading)
        for index in reversed(range(1, leading)):
            item = [_COMMA, self._gap, self._value(shape.item(index)), rest]
            rest = self._rules.add([item] + [[]] * (index >= least))
        return [*found, [_OPEN_BRACKET, self._gap, self._value(shape.item(0)), rest, self._gap, _CLOSE_BRACKET]]

    def _object(self, shape: Shape) -> list[Alternative]:
        """Named properties come in the schema's order, and then any others."""
        least, _ = shape.limits("Properties")
        if least > max(1, len(shape.required)):  # a grammar cannot keep a name from repeating
            raise shape.having("minProperties")[0][0].refusal("minProperties", "cannot be enforced beyond `required`")
        name_schemas = tuple(part.child(keyword) for part, keyword in shape.having("propertyNames"))
        name_shapes = self._branches.shapes(name_schemas)
        # `first` is the members from some property on, and `rest` is the same after an earlier member.
        first, rest = self._other_members(shape, name_shapes)
        for name in reversed(shape.names):
            allowed = any(each.allows(name) for each in name_shapes)
            value = self._value(shape.member(name)) if allowed else self._rules.add()
            member, optional = [written(name), _COLON, _SPACE, value, rest], name not in shape.required
            first = self._rules.add([member] + [[first]] * optional)
            rest = self._rules.add([[_COMMA, self._gap, *member]] + [[rest]] * optional)
        empty = [[_OPEN_BRACE, _CLOSE_BRACE]] * (least == 0 and not shape.required)
        return [*empty, [_OPEN_BRACE, self._gap, first, self._gap, _CLOSE_BRACE]]

    def _other_members(self, shape: Shape, name_shapes: list[Shape]) -> tuple[str, str]:
        _, most = shape.limits("Properties")
        room = None if most is None else most - len(shape.names)
        if room is not None and room < 0:
            raise shape.having("maxProperties")[0][0].refusal(
                "maxProperties", "is below the number of named properties"
            )
        if not shape.open or room == 0:
            return self._rules.add(), self._rules.add([[]])
        name = self._rules.add(each for name_shape in name_shapes for each in self._other_names(shape, name_shape))
        member = [name, _COLON, _SPACE, self._value(shape.member(None))]
        further = [_COMMA, self._gap, *member]
        first = self._rules.add([[*member, self._rules.repeat(further, 0, None if room is None else room - 1)]])
        return first, self._rules.repeat(further, 0, room)

    def _other_names(self, shape: Shape, allowed: Shape) -> list[Alternative]:
        """Never a named property's name: a reader keeps the later value, which its schema has not seen."""
        if allowed.listed is not None:
            return [
                [written(name)] for name in self._listed(allowed) if isinstance(name, str) and name not in shape.names
            ]
        if "string" not in allowed.types:
            return []
        if not shape.names:
            return [[self._scalars.string(allowed)]]
        taken = regex.read("^(" + "|".join(re.escape(name).replace("\0", r"\x00") for name in shape.names) + ")$")
        try:
            return [[self._scalars.quoted(allowed.strings(Search(taken, wanted=False)))]]
        except GrammarError as error:
            raise shape.parts[0].refusal("additionalProperties", f"beside these properties {error}") from None
