"""Expands $ref, allOf, anyOf and oneOf, until a value's schemas are a plain choice between shapes."""

from engine.grammar.schema.document import Schema
from engine.grammar.schema.shape import Schemas, Shape

MOST_SHAPES = 4096
_PROOF_DEPTH = 3  # how far into two branches to look for what tells them apart


class Branches:
    def __init__(self) -> None:
        self._known: dict[tuple[Schemas, bool], list[Shape]] = {}

    def shapes(self, schemas: Schemas, exclusive: bool = True) -> list[Shape]:
        """Unless `exclusive`, oneOf is read as anyOf, which gives at least all valid values and needs no proof."""
        if (schemas, exclusive) not in self._known:
            shapes = [Shape()]
            for schema in schemas:
                shapes = self._apply(schema, shapes, (), exclusive)
            self._known[schemas, exclusive] = shapes
        return self._known[schemas, exclusive]

    def _apply(self, schema: Schema, shapes: list[Shape], within: Schemas, exclusive: bool) -> list[Shape]:
        if schema in within:
            raise within[-1].refusal("$ref", "leads back to itself without entering an object or array")
        within, keywords = (*within, schema), schema.keywords
        if keywords.keys() - {"$ref", "allOf", "anyOf", "oneOf"}:
            shapes = [
                each if schema in each.parts else Shape((*each.parts, schema), each.also_required) for each in shapes
            ]
        if "$ref" in keywords:
            shapes = self._apply(schema.referred(), shapes, within, exclusive)
        for part in schema.children("allOf") if "allOf" in keywords else ():
            shapes = self._apply(part, shapes, within, exclusive)
        for keyword in ("anyOf", "oneOf"):
            if keyword not in keywords:
                continue
            if len(keywords[keyword]) * len(shapes) > MOST_SHAPES:
                raise schema.refusal(keyword, f"makes more than the limit of {MOST_SHAPES} alternatives")
            branches = [self._apply(branch, shapes, within, exclusive) for branch in schema.children(keyword)]
            if keyword == "oneOf" and exclusive:
                branches = self._kept_apart(schema, branches)
            shapes = list(dict.fromkeys(shape for branch in branches for shape in branch))
        return shapes

    def _kept_apart(self, schema: Schema, branches: list[list[Shape]]) -> list[list[Shape]]:
        """A value written for one branch must be invalid under each of the others."""
        rivals = [self.shapes((branch,), exclusive=False) for branch in schema.children("oneOf")]

        def apart(index: int, shape: Shape) -> Shape:
            for other, shapes in enumerate(rivals):
                for rival in shapes if other != index else ():
                    if self._disjoint(shape, rival, _PROOF_DEPTH):
                        continue
                    # A discriminator with a default is not required, and pydantic's often has one.
                    tags = self._telling_names(shape, rival, list(shape.names), _PROOF_DEPTH)
                    if not tags or shape.types & rival.types != {"object"} or shape.listed is not None:
                        problem = f"has branches ({index} and {other}) that one value may both match; use anyOf"
                        raise schema.refusal("oneOf", problem)
                    shape = shape.requiring(tags[:1])
            return shape

        return [[apart(index, shape) for shape in branch] for index, branch in enumerate(branches)]

    def _disjoint(self, shape: Shape, rival: Shape, depth: int) -> bool:
        """True only if no value is valid under both."""
        if shape.listed is not None and rival.listed is not None:
            return shape.listed.keys().isdisjoint(rival.listed)
        for one, other in ((shape, rival), (rival, shape)):
            if one.listed is not None:
                return not any(kind in other.types for kind, _ in one.listed)
        return all(self._disjoint_in(kind, shape, rival, depth) for kind in shape.types & rival.types)

    def _disjoint_in(self, kind: str, shape: Shape, rival: Shape, depth: int) -> bool:
        both = Shape(shape.parts + rival.parts)
        if kind == "object":
            return bool(self._telling_names(shape, rival, [*shape.required, *rival.required], depth))
        if kind in ("integer", "number"):
            low, high = both.bounds(whole=kind == "integer")
            return low is not None and high is not None and low > high
        if kind in ("string", "array"):
            least, most = both.limits("Length" if kind == "string" else "Items")
            if most is not None and least > most:
                return True
            return kind == "array" and least > 0 and self._never_both(shape.item(0), rival.item(0), depth)
        return False

    def _telling_names(self, shape: Shape, rival: Shape, names: list[str], depth: int) -> list[str]:
        return [name for name in names if self._never_both(shape.member(name), rival.member(name), depth)]

    def _never_both(self, ours: Schemas, theirs: Schemas, depth: int) -> bool:
        return depth > 0 and all(
            self._disjoint(one, other, depth - 1)
            for one in self.shapes(ours, exclusive=False)
            for other in self.shapes(theirs, exclusive=False)
        )
