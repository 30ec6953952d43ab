"""What a worker tells its router of the drafter, so that the router can check and stage an update of it."""

from typing import Literal

from msgspec import Struct

from engine.parts.naming import Shape
from engine.parts.scheme import Scheme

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
