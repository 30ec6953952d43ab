"""Multiplies a value's schemas out into a choice between shapes, which hold no reference, choice or negation."""

from typing import Any

from engine.grammar.schema.document import Schema, Unenforceable
from engine.grammar.schema.formats import FORMATS
from engine.grammar.schema.scalars import scalar
from engine.grammar.schema.shape import COUNTED, KINDS, Schemas, Shape

MOST_SHAPES = 4096  #: Alternatives for one value in a schema, multiplied out
MOST_WORK = 200_000  # a few seconds

_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum", "pattern": "notPattern"}
_OPPOSITES |= {opposite: keyword for keyword, opposite in _OPPOSITES.items()}
_NO_OPPOSITE = {"multipleOf": "integer", "uniqueItems": "array", "contains": "array", "propertyNames": "object"}


class Branches:
    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self._work = 0

    def shapes(self, schemas: Schemas) -> list[Shape]:
        found, unsettled = [], self._loosely(schemas)[::-1]
        while unsettled:
            shape = unsettled.pop()
            for index, (rival, owner) in enumerate(shape.rivals):
                if (ways := self._apart(shape, rival, owner)) is not None:
                    # Made once, so that a recursive schema has only so many shapes.
                    opposite = self._known.setdefault((rival, repr(ways)), owner.derive("not", {"anyOf": ways}))
                    rest = Shape(shape.parts, shape.rivals[index + 1 :])
                    unsettled += filter(self._possible, self._apply(opposite, [rest]))
                    break
            else:
                found.append(shape)
        return found

    def _loosely(self, schemas: Schemas) -> list[Shape]:
        """These still have their rivals, so they allow at least all valid values."""
        if schemas not in self._known:
            shapes = [Shape()]
            for schema in schemas:
                shapes = self._apply(schema, shapes)
            self._known[schemas] = shapes
        return self._known[schemas]

    def _apply(self, schema: Schema, shapes: list[Shape], within: Schemas = ()) -> list[Shape]:
        if schema in within:
            raise Unenforceable(within[-1], "$ref", "leads back to itself without entering an object or array")
        within, self._work = (*within, schema), self._work + len(shapes)
        for combine, keyword, others in schema.steps:
            if combine == "own":
                shapes = [Shape(tuple(dict.fromkeys([*each.parts, schema])), each.rivals) for each in shapes]
            elif combine == "none":
                shapes = [Shape(each.parts, (*each.rivals, *((it, schema) for it in others))) for each in shapes]
            elif combine == "any":
                options = (each for other in others for each in self._apply(other, shapes, within) if each.kinds)
                if len(shapes := list(dict.fromkeys(options))) > MOST_SHAPES or self._work > MOST_WORK:
                    raise Unenforceable(schema, keyword, "makes too many alternatives")
            for other in others if combine == "all" else ():
                shapes = self._apply(other, shapes, within)
        return shapes

    def _possible(self, shape: Shape, depth: int = 3) -> bool:
        """False only if no value has this shape."""
        self._work += 3
        items = range(min(shape.limits("Items")[0], 3))
        needed = {"object": map(shape.member, shape.required), "array": map(shape.item, items)}

        def filled(kind: str) -> bool:
            return all(any(self._possible(it, depth - 1) for it in self._loosely(each)) for each in needed[kind])

        return not depth or any(filled(it) if it in needed else scalar(shape, it, True) for it in sorted(shape.kinds))

    def _tags(self, shape: Shape) -> dict[str, set[str]]:
        """The values of each property that has a list of them."""
        if (key := ("tags", shape.parts)) not in self._known:
            self._known[key] = {}
            for name in shape.names:
                if (lists := [each.listed for each in self._loosely(shape.member(name))]) and all(lists):
                    self._known[key][name] = set().union(*filter(None, lists))
        return self._known[key]

    def _apart(self, shape: Shape, rival: Schema, owner: Schema) -> list[Any] | None:
        """The ways in which a value of this shape can fail the rival. None if it always does.

        Two shortcuts keep a union of many objects small: a discriminator is written, and a name that only the rival
        needs is not.
        """
        theirs = self._loosely((rival,))
        other = theirs[0] if shape.kinds == {"object"} and len(theirs) == 1 else Shape()
        ours = self._tags(shape) if other.names else {}
        tags = [name for name, values in self._tags(other).items() if values.isdisjoint(ours.get(name, values))]
        if any(name in shape.required or name in other.required for name in tags):
            return None
        if not any(map(self._possible, self._apply(rival, [Shape(shape.parts)]))):
            return None
        shortcuts: list[Any] = [{"required": [name]} for name in tags]
        shortcuts += [{"properties": {name: False}} for name in other.required if name not in shape.names]
        stubborn = _NO_OPPOSITE | ({"format": "string"} if rival.keywords.get("format") in FORMATS else {})
        for keyword, kind in stubborn.items() if not shortcuts else ():
            if kind in shape.kinds and rival.keywords.get(keyword) not in (None, False, *shape.given(keyword)):
                raise Unenforceable(owner, "not", f"has to rule out a {keyword}, which cannot be enforced")
        return shortcuts[:1] or _ways_to_fail(rival, list(shape.names))


def _ways_to_fail(rival: Schema, names: list[str]) -> list[Any]:
    """A fault in an unnamed property, or in an item after the first, is not among them."""
    own = Shape((rival,))
    ways: list[Any] = [{"kinds": KINDS - own.kinds}]
    for combine, _, others in rival.steps:
        ways += [{"noneOf": others}] if combine == "any" else [{"not": it} if combine == "all" else it for it in others]
    if own.listed is not None:
        ways.append({"kinds": own.kinds - {"array", "object"}, "notEnum": own.listed})
    for keyword, value in rival.keywords.items():
        if keyword in _OPPOSITES:
            ways.append({"type": "string" if isinstance(value, str) else "number", _OPPOSITES[keyword]: value})
        elif kind := COUNTED.get(keyword[3:]):
            end, step = ("max", -1) if keyword.startswith("min") else ("min", 1)
            ways.append({"type": kind, end + keyword[3:]: value + step})
    ways += [{"type": "object", "properties": {name: False}} for name in own.required]
    for name in own.names | dict.fromkeys(names):
        ways += [{"type": "object", "required": [name], "properties": {name: {"not": it}}} for it in own.member(name)]
    for index in range(len(rival.keywords.get("prefixItems", ())) + 1):
        items = {"type": "array", "minItems": index + 1}
        ways += [items | {"prefixItems": [True] * index + [{"not": each}]} for each in own.item(index)]
    return ways
