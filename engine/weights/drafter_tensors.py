"""What a worker tells its router of the drafter, so that the router can check and stage an update of it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from engine.parts.naming import Naming, Shape
from engine.parts.scheme import CODES, Scheme, place_of

# The target's own prediction layers, a head, or a whole model.
DrafterKind = Literal["layers", "head", "model"]

# A staged update holds the whole model and, under this prefix, the whole drafter or none of it.
STAGED = "drafter/"
DRAFT_IDS = "d2t"  # for each token of a reduced vocabulary, the offset to its id in the target's
# Endings of tensors that repeat the target's, or the ids. A head that was launched without one does without it.
COPIES = "t2d", "embed_tokens.weight", "shared_head.head.weight", "verifier_lm_head.weight", "verifier_norm.weight"


class DrafterTensors(Struct, frozen=True):
    kind: DrafterKind
    arithmetic: str
    shapes: dict[str, Shape]  # under our names, and none fused
    fused: dict[str, tuple[Shape, list[str]]]  # with the names of what each holds
    renames: tuple[tuple[str, str], ...]
    ignored: tuple[str, ...]  # as in `Naming`
    copies: tuple[str, ...]  # endings of names that are ignored unless `shapes` has them
    quantization: Scheme | None = None

    def fit(self, staged: Mapping[str, Shape]) -> bool:
        """Whether these are all of this drafter's. A saved update may hold those of an earlier launch's instead."""
        known = {name: (shape, [name]) for name, shape in self.shapes.items()} | self.fused
        naming, held = Naming(self.renames, self.ignored), set[str]()
        places = {name: place_of(name, naming, self.quantization, known.__contains__) for name in staged}
        quantized = {ours for ours, role in places.values() if role != CODES}  # the loader checks their shapes
        for name, (ours, _) in places.items():
            expected, pieces = known.get(ours, (None, []))
            if expected is None or (tuple(staged[name]) != expected and ours not in quantized):
                return False
            held.update(pieces)
        return held.issuperset(self.shapes)
