"""A checkpoint's tensors under the names that a spec uses, however the checkpoint names, fuses and quantizes them."""

from functools import lru_cache

import torch
from torch import Tensor

from engine.device.quantized import Quantized, Source, floats
from engine.errors import LaunchError
from engine.formats import Format
from engine.parts.naming import Shape
from engine.parts.scheme import CODES, IDLE_BIAS
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import Checkpoint
from engine.weights.layouts import Header, Layout

_FUSED_AT_ONCE = 2  # the experts' matrices take turns between so many


class ModelTensors:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        """Drops what the spec ignores from `checkpoint`.

        An update may replace a piece of a fused tensor, so one that is stored by itself comes first.
        """
        checkpoint.drop(spec.ignores)
        self.checkpoint, self._spec = checkpoint, spec
        self._stored: dict[str, dict[str, str]] = {}  # by our name, and then by role
        for stored in checkpoint.shapes:
            name, role = spec.place_of(stored)
            if (other := self._stored.setdefault(name, {}).setdefault(role, stored)) != stored:
                raise LaunchError(f"{checkpoint.folder} has one tensor twice, as {other} and {stored}")
        self._scale_rows: dict[str, tuple[int, slice]] = {}  # where an expert's matrix has its scales, if stacked
        for name in spec.fused:
            if self._stored.get(name, {}).keys() == {"scales"}:
                self._share_scales(name)
        present = [name for name in spec.fused if name in self._stored]
        self._inside = {piece: name for name in present for piece in spec.fused[name].cuts if piece not in self._stored}
        self._read_fused = lru_cache(_FUSED_AT_ONCE)(self._read)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or name in self._inside

    def is_quantized(self, name: str) -> bool:
        return bool(self._stored.get(self._inside.get(name, name), {}).keys() - {CODES, IDLE_BIAS})

    def format(self, name: str, *shape: int) -> Format | None:
        """Without reading the tensor."""
        if not self.is_quantized(name):
            return None
        if name in self._inside:
            name, shape = self._inside[name], self._spec.fused[self._inside[name]].shape
        dtypes = {role: self.checkpoint.dtype(stored) for role, stored in self._stored[name].items()}
        return self._layout(name, shape, dtypes).format

    def weight(self, name: str, *shape: int) -> Tensor:
        """As floats, however it is stored."""
        return floats(self.source(name, *shape))

    def source(self, name: str, *shape: int) -> Source:
        if name not in self._inside:
            layout, stored = self._read(name, shape)
            return layout.read(stored) if layout else stored[CODES]
        fused = self._spec.fused[self._inside[name]]
        (layout, stored), cut = self._read_fused(self._inside[name], fused.shape), fused.cuts[name]
        if layout:
            whole: Quantized = layout.read(stored, cut.expert)
            return whole[torch.arange(len(whole)).view(cut.groups, -1)[:, cut.rows].flatten()]
        tensor = stored[CODES] if cut.expert is None else stored[CODES][cut.expert]
        runs = (tensor.T if cut.transposed else tensor).unflatten(0, (cut.groups, -1))
        return runs[:, cut.rows].flatten(0, 1).contiguous()

    def release(self) -> None:
        self._read_fused.cache_clear()

    def _share_scales(self, name: str) -> None:
        """transformers saves a layer's experts with their FP8 codes apart, but the scales of their blocks stacked."""
        fused, scheme, scales = self._spec.fused[name], self._spec.quantization, self._stored[name]["scales"]
        if not scheme or scheme.method != "fp8" or not (block := scheme.kinds[0].rows):
            return
        for piece, cut in fused.cuts.items():
            roles = self._stored.get(piece, {})
            if cut.expert is None or cut.transposed or roles.keys() != {CODES}:
                continue
            if self.checkpoint.dtype(roles[CODES]) != torch.float8_e4m3fn:  # an update has replaced it
                continue
            (start, stop, _), shape = cut.rows.indices(fused.shape[1]), self.checkpoint.shapes[scales]
            if start % block or shape[:-1] != (fused.shape[0], -(-fused.shape[1] // block)):
                problem = f"has shape {list(shape)}, which does not give {roles[CODES]} blocks of its own"
                raise LaunchError(f"{scales} in {self.checkpoint.folder} {problem}")
            roles["scales"], self._scale_rows[piece] = scales, (cut.expert, slice(start // block, -(-stop // block)))
            self._stored.pop(name, None)

    def _read(self, name: str, shape: Shape) -> tuple[Layout | None, dict[str, Tensor]]:
        checkpoint, roles = self.checkpoint, dict(self._stored.get(name, {}))
        if (bias := roles.pop(IDLE_BIAS, None)) and checkpoint.weight(bias, shape[0]).any():
            raise LaunchError(f"{bias} in {checkpoint.folder} is not zero, but the model has no such bias")
        if not self.is_quantized(name):
            return None, {CODES: checkpoint.weight(roles.get(CODES, name), *shape)}
        stored = {role: checkpoint.tensor(each, *checkpoint.shapes[each]) for role, each in sorted(roles.items())}
        if name in self._scale_rows:
            stored["scales"] = stored["scales"][self._scale_rows[name]]
        return self._layout(name, shape, {role: each.dtype for role, each in stored.items()}), stored

    def _layout(self, name: str, shape: Shape, dtypes: dict[str, torch.dtype]) -> Layout:
        scheme, fused, where = self._spec.quantization, self._spec.fused.get(name), self.checkpoint.folder
        roles = {role: stored for role, stored in self._stored[name].items() if role != IDLE_BIAS}
        if not scheme or len(shape) < 2:
            raise LaunchError(f"{max(roles.values())} in {where} quantizes {name} in a way that is not supported")
        headers = {role: Header(each, self.checkpoint.shapes[each], dtypes[role]) for role, each in roles.items()}
        if name in self._scale_rows:
            (_, rows), scales = self._scale_rows[name], headers["scales"]
            headers["scales"] = scales._replace(shape=(rows.stop - rows.start, scales.shape[-1]))
        return Layout.find(scheme, shape, headers, where, fused)
