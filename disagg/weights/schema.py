"""What an update may and must hold: the fleet's own tensors, under any of their names, fused or not.

The drafter's go by their names in a staged update, which start with STAGED.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from disagg.weights.errors import UpdateFailed
from disagg.weights.tensors import Stored
from engine.families.config import load_config
from engine.parts.naming import EMBEDDING, HEAD, Naming, Shape
from engine.parts.scheme import CODES, Scheme, place_of
from engine.parts.spec import ModelSpec
from engine.spec.head_layout import read_head
from engine.weights.drafter_tensors import DRAFT_IDS, STAGED, DrafterTensors
from engine.weights.header import DTYPES, ID_DTYPES, STORED_DTYPES

Selector = Literal["all", "target", "draft"]  # whose tensors a call brings

_TENSORS_PER_MATRIX = 5  # at most, if it is quantized


class Schema:
    def __init__(self, shapes: Mapping[str, Shape], config: ModelSpec, drafter: DrafterTensors | None = None) -> None:
        if not shapes:
            raise UpdateFailed("no worker has joined yet")
        self._config, self._drafter = config, drafter
        self.shapes = {name: tuple(shape) for name, shape in shapes.items() if not config.ignores(name)}
        self.required = set(self.shapes)  # the model's
        if config.tied_embeddings:
            self.shapes[HEAD] = self.shapes[EMBEDDING]
            self.required.discard(HEAD)
        self._fused = {name: (each.shape, list(each.cuts)) for name, each in config.fused.items()}
        self._drafter_naming = Naming(drafter.renames, drafter.ignored) if drafter else Naming()
        self._drafter_scheme = drafter.quantization if drafter else None
        self.drafters = {STAGED + name for name in drafter.shapes} if drafter else set()
        if drafter:
            self.shapes |= {STAGED + name: shape for name, shape in drafter.shapes.items()}
            for name, (shape, pieces) in drafter.fused.items():
                self._fused[STAGED + name] = shape, [STAGED + piece for piece in pieces]

    @property
    def drafts_with_own_layers(self) -> bool:
        return bool(self._drafter and self._drafter.kind == "layers")

    @property
    def header_names(self) -> list[str]:
        """A file of the whole model and drafter needs no more room in its header than these."""
        return [*self.shapes] * (_TENSORS_PER_MATRIX if self._config.quantization or self._drafter_scheme else 1)

    def staged_name(self, name: str, selector: Selector) -> str:
        """A head's or a draft model's names are much like the model's, so "all" means the model's checkpoint."""
        is_own_layer = selector == "all" and self.drafts_with_own_layers and self._has(STAGED + name)
        return STAGED + name if selector == "draft" or is_own_layer else name

    def is_ignored(self, name: str) -> bool:
        if not name.startswith(STAGED):
            return self._config.ignores(name)
        if self._has(name) or not self._drafter:
            return False
        name = name.removeprefix(STAGED)
        if self._drafter_scheme and self._drafter_scheme.ignores(name):
            return True
        if self.drafts_with_own_layers:  # they come among the rest of the checkpoint
            is_prediction = self._config.naming.ours(name).startswith(tuple(self._config.prediction_layers))
            if self._has(name) or (self._config.naming.ignores(name) and not is_prediction):
                return True
        return name.endswith(self._drafter.copies) or self._drafter_naming.ignores(name)

    def held_by(self, names: Iterable[str]) -> list[str]:
        """What these tensors hold, under the names of `shapes`."""
        return [each for name in map(self._ours, names) for each in self._fused.get(name, ((), [name]))[1]]

    def is_whole(self, held: Collection[str]) -> bool:
        """All of the model, and all or none of the drafter."""
        return self.required.issubset(held) and (self.drafters.isdisjoint(held) or self.drafters.issubset(held))

    def fits_drafter(self, staged: Mapping[str, Stored]) -> bool:
        shapes = {name.removeprefix(STAGED): each.entry.shape for name, each in staged.items()}
        return bool(self._drafter and self._drafter.fit(shapes))

    def check_config(self, other: ModelSpec) -> None:
        if other.arithmetic != self._config.arithmetic:
            differences = self._config.differences(other) or [f"it is a {other.architecture}"]
            raise UpdateFailed(f"its config.json is not the served model's: {'; '.join(differences)}")
        _check_scheme(other.quantization, self._config.quantization)

    def check_drafter_config(self, folder: Path, tensors: Collection[str]) -> None:
        if not (drafter := self._drafter):
            raise UpdateFailed("the fleet has no drafter with weights")
        if drafter.kind != "layers":
            other = load_config(folder) if drafter.kind == "model" else read_head(folder, tensors, self._config)
            if other.arithmetic != drafter.arithmetic:
                raise UpdateFailed("its config.json is not the served drafter's")
            _check_scheme((other if isinstance(other, ModelSpec) else other.config).quantization, drafter.quantization)

    def check_tensor(self, name: str, dtype: str, shape: Shape) -> None:
        ours, role = self._place(name)
        if role != CODES:
            raise UpdateFailed(f"{name[:200]} is part of a quantized matrix; send floats, or update from disk")
        if (expected := self._fused[ours][0] if ours in self._fused else self.shapes.get(ours)) is None:
            raise UpdateFailed(f"the {_owner(name)} has no tensor {name.removeprefix(STAGED)[:200]}")
        if shape != expected:
            raise UpdateFailed(f"{name} has shape {list(shape)}; expected {list(expected)}")
        what, dtypes = ("ids", ID_DTYPES) if ours == STAGED + DRAFT_IDS else ("weights", DTYPES)
        if dtype not in dtypes.values():
            said = {stored: torch_name for torch_name, stored in ID_DTYPES.items()}.get(dtype, dtype[:40])
            raise UpdateFailed(f"{name} is {said}; {what} must be one of {', '.join(dtypes)}")

    def remainder(self, given: Collection[str], checkpoint: Mapping[str, Stored]) -> dict[str, Stored]:
        """The checkpoint's tensors that, with those `given`, make a whole model, and a whole drafter or none."""
        held = Counter(self.held_by(given))
        if twice := [name for name, times in held.items() if times > 1]:
            raise UpdateFailed(f"{twice[0]} came twice, under different names or inside a fused tensor")
        replaced = {*held, HEAD} if EMBEDDING in held and self._config.tied_embeddings else set(held)
        # A fused tensor stays while any of it is needed. Workers prefer a piece that is stored by itself.
        rest = {
            name: each
            for name, each in checkpoint.items()
            if not (self.is_ignored(name) or replaced.issuperset(self.held_by([name])))
        }
        quantized = {ours for ours, role in map(self._place, rest) if role != CODES}  # workers check those
        quantized.update(self.held_by(name for name in rest if self._place(name)[1] != CODES))  # scales may be stacked
        for name, stored in rest.items():
            if self._ours(name) not in quantized:
                self.check_tensor(name, stored.entry.dtype, stored.entry.shape)
            elif stored.entry.dtype not in STORED_DTYPES.values():
                raise UpdateFailed(f"{name} is {stored.entry.dtype[:40]}, which no supported quantization uses")
        if not self.is_whole(whole := {*held, *self.held_by(rest)}):
            missing = self.required - whole or self.drafters - whole
            owner, example = _owner(min(missing)), min(missing).removeprefix(STAGED)
            raise UpdateFailed(f"the checkpoint lacks {len(missing)} of the {owner}'s tensors, such as {example}")
        return rest

    def _ours(self, name: str) -> str:
        return self._place(name)[0]

    def _place(self, name: str) -> tuple[str, str]:
        if not name.startswith(STAGED):
            return self._config.place_of(name)

        def has(ours: str) -> bool:
            return STAGED + ours in self.shapes or STAGED + ours in self._fused

        ours, role = place_of(name.removeprefix(STAGED), self._drafter_naming, self._drafter_scheme, has)
        return STAGED + ours, role

    def _has(self, name: str) -> bool:
        return (ours := self._ours(name)) in self.shapes or ours in self._fused


def _check_scheme(given: Scheme | None, served: Scheme | None) -> None:
    """Floats can be rounded to any format, but codes are taken only as they are."""
    if given and given != served:
        stated = f"is quantized as {served}" if served else "is not quantized"
        raise UpdateFailed(f"it is quantized as {given}, but the served checkpoint {stated}")


def _owner(name: str) -> str:
    return "drafter" if name.startswith(STAGED) else "model"
