"""A checkpoint's tensors under the names that a spec uses, however the checkpoint names and fuses them."""

from functools import lru_cache

from torch import Tensor

from engine.errors import LaunchError
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint

_FUSED_AT_ONCE = 2  # the experts' matrices take turns between so many


class ModelTensors:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        """Drops what the spec ignores from `checkpoint`.

        An update may replace a piece of a fused tensor, so one that is stored by itself comes first.
        """
        checkpoint.drop(spec.naming.ignores)
        self.checkpoint, self._spec = checkpoint, spec
        self._stored: dict[str, str] = {}
        for stored in checkpoint.shapes:
            if (other := self._stored.setdefault(spec.naming.ours(stored), stored)) != stored:
                raise LaunchError(f"{checkpoint.folder} has one tensor twice, as {other} and {stored}")
        present = [name for name in spec.fused if name in self._stored]
        self._inside = {piece: name for name in present for piece in spec.fused[name].cuts}
        self._read_fused = lru_cache(_FUSED_AT_ONCE)(checkpoint.weight)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._inside

    def weight(self, name: str, *shape: int) -> Tensor:
        if name in self._stored or name not in self._inside:
            return self.checkpoint.weight(self._stored.get(name, name), *shape)
        fused = self._spec.fused[self._inside[name]]
        tensor, cut = self._read_fused(self._stored[self._inside[name]], *fused.shape), fused.cuts[name]
        tensor = tensor if cut.expert is None else tensor[cut.expert]
        runs = (tensor.T if cut.transposed else tensor).unflatten(0, (cut.groups, -1))
        return runs[:, cut.rows].flatten(0, 1).contiguous()

    def release(self) -> None:
        self._read_fused.cache_clear()
