"""What an update may and must hold: the fleet's own tensors, by name and shape."""

from collections.abc import Collection, Mapping
from dataclasses import fields

from disagg.weights.errors import UpdateFailed
from disagg.weights.tensors import DTYPES, Shape, Stored
from engine.families.config import ModelConfig

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def is_ignored(name: str) -> bool:
    """Older checkpoints and trainers carry RoPE's frequencies, which the config already fixes."""
    return name.endswith(".inv_freq")


class Schema:
    def __init__(self, shapes: Mapping[str, Shape], config: ModelConfig) -> None:
        if not shapes:
            raise UpdateFailed("no worker has joined yet")
        self._config = config
        self.shapes = {name: tuple(shape) for name, shape in shapes.items() if not is_ignored(name)}
        self.required = set(self.shapes)
        if config.tied_embeddings:
            self.shapes[_HEAD] = self.shapes[_EMBEDDING]
            self.required.discard(_HEAD)

    def check_config(self, other: ModelConfig) -> None:
        ours = self._config
        if other.arithmetic != ours.arithmetic:
            differences = [
                f"{name} is {getattr(other, name)}, not {getattr(ours, name)}"
                for name in (each.name for each in fields(ours))
                if getattr(other, name) != getattr(ours, name)
            ]
            raise UpdateFailed(f"its config.json is not the served model's: {'; '.join(differences)}")

    def check_tensor(self, name: str, dtype: str, shape: Shape) -> None:
        if name not in self.shapes:
            raise UpdateFailed(f"the model has no tensor {name[:200]}")
        if shape != self.shapes[name]:
            raise UpdateFailed(f"{name} has shape {list(shape)}; expected {list(self.shapes[name])}")
        if dtype not in DTYPES.values():
            raise UpdateFailed(f"{name} is {dtype[:40]}; weights must be one of {', '.join(DTYPES)}")

    def remainder(self, given: Collection[str], checkpoint: Mapping[str, Stored]) -> dict[str, Stored]:
        """The checkpoint's tensors that, with those `given`, make a whole model."""
        replaced = {*given, _HEAD} if _EMBEDDING in given and self._config.tied_embeddings else given
        rest = {name: each for name, each in checkpoint.items() if name not in replaced and not is_ignored(name)}
        for name, stored in rest.items():
            self.check_tensor(name, stored.entry.dtype, stored.entry.shape)
        if missing := self.required.difference(given, rest):
            raise UpdateFailed(f"the checkpoint lacks {len(missing)} of the model's tensors, such as {min(missing)}")
        return rest
