"""What an update may and must hold: the fleet's own tensors, under any of their names, fused or not."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from disagg.weights.errors import UpdateFailed
from disagg.weights.tensors import DTYPES, Shape, Stored
from engine.parts.naming import EMBEDDING, HEAD
from engine.parts.spec import ModelSpec


class Schema:
    def __init__(self, shapes: Mapping[str, Shape], config: ModelSpec) -> None:
        if not shapes:
            raise UpdateFailed("no worker has joined yet")
        self._config, self.is_ignored = config, config.naming.ignores
        self.shapes = {name: tuple(shape) for name, shape in shapes.items() if not self.is_ignored(name)}
        self.required = set(self.shapes)
        if config.tied_embeddings:
            self.shapes[HEAD] = self.shapes[EMBEDDING]
            self.required.discard(HEAD)

    def held_by(self, names: Iterable[str]) -> list[str]:
        """What these tensors hold, under the names of `shapes`."""
        return [ours for name in names for ours in self._config.held_by(name)]

    def check_config(self, other: ModelSpec) -> None:
        if other.arithmetic != self._config.arithmetic:
            differences = self._config.differences(other) or [f"it is a {other.architecture}"]
            raise UpdateFailed(f"its config.json is not the served model's: {'; '.join(differences)}")

    def check_tensor(self, name: str, dtype: str, shape: Shape) -> None:
        ours, fused = self._config.naming.ours(name), self._config.fused
        if (expected := fused[ours].shape if ours in fused else self.shapes.get(ours)) is None:
            raise UpdateFailed(f"the model has no tensor {name[:200]}")
        if shape != expected:
            raise UpdateFailed(f"{name} has shape {list(shape)}; expected {list(expected)}")
        if dtype not in DTYPES.values():
            raise UpdateFailed(f"{name} is {dtype[:40]}; weights must be one of {', '.join(DTYPES)}")

    def remainder(self, given: Collection[str], checkpoint: Mapping[str, Stored]) -> dict[str, Stored]:
        """The checkpoint's tensors that, with those `given`, make a whole model."""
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
        for name, stored in rest.items():
            self.check_tensor(name, stored.entry.dtype, stored.entry.shape)
        if missing := self.required.difference(held, self.held_by(rest)):
            raise UpdateFailed(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {min(missing)}")
        return rest
