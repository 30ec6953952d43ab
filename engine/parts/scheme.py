"""How a checkpoint is quantized: what its config declares, and which of its tensors make one matrix."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from engine.formats import Codes, Format, fitting_group
from engine.parts.naming import Naming
from engine.parts.part import Weight

CODES = "codes"  # the role of a tensor that has its matrix's own name, as all of an unquantized checkpoint's do
IDLE_BIAS = "idle bias"  # that of the zeros that AutoGPTQ saves beside a matrix that has no bias

_ROLES = {
    **dict.fromkeys(("qweight", "packed", "blocks"), CODES),
    **dict.fromkeys(("scale", "scales", "scale_inv"), "scales"),  # weights are multiplied by each, despite the name
    **dict.fromkeys(("qzeros", "zero_point"), "zeros"),
    "g_idx": "groups",
    "global_scale": "divisor",
    "scale_2": "factor",
    "shape": "shape",
}
_BESIDE_WEIGHT = re.compile(r"(.+)\.(qweight|qzeros|scales|g_idx)")
_AFTER_NAME = re.compile(rf"(.+(?:\.weight|_proj))_(?:weight_)?({'|'.join(_ROLES)})")
_UNUSED = re.compile(
    r".+(?:\.|_proj_)(?:input|output|activation|[qkv]|kv|prob)_(?:scale|scale_ub|global_scale|zero_point)"
    r"|.+_proj\.[kv]_bias"  # ModelOpt's zero points for KV
    r"|.+\.experts\.novices"  # empty, unless the config has a moe_sparsity_config
)


class Kind(NamedTuple):
    """Of matrix. A scale covers `rows` by `inputs` weights, where 0 is all."""

    codes: Codes
    rows: int = 0
    inputs: int = 0
    symmetric: bool = True
    narrow: bool = False  # its scales are E4M3, under one more for the whole matrix, as in NVFP4

    @property
    def bits(self) -> int:
        return int(self.codes[-1])

    def __str__(self) -> str:
        zeros = "" if self.symmetric else " with zero points"
        return f"{self.codes}{zeros} in blocks of {self.rows or 'all'} by {self.inputs or 'all'}"

    def format(self, inputs: int, wide: bool, ordered: bool = False) -> Format:
        group = fitting_group(self.inputs, inputs)
        return Format(self.codes, group, wide, not self.symmetric, ordered, narrow=self.narrow)


@dataclass(frozen=True)
class Scheme:
    """Tools write their lists of unquantized layers in many dialects, so a loader goes by which have scales."""

    method: str
    kinds: tuple[Kind, ...]  # each quantized matrix is one of them
    zeros_lack_one: bool = False  # as in GPTQ's first format
    act_order: bool = False  # a GPTQ matrix's groups are not runs of inputs
    skipped: tuple[str, ...] = field(default=(), compare=False, repr=False)  # that list, for estimates

    def __str__(self) -> str:
        extras = ["first format"] * self.zeros_lack_one + ["act-order"] * self.act_order
        return f"{self.method} ({', '.join([*map(str, self.kinds), *extras])})"

    def split(self, stored: str) -> tuple[str, str]:
        """The name that a tensor's matrix would have if it were not quantized, and the tensor's role in it."""
        if self.method in ("awq", "gptq"):
            match = _BESIDE_WEIGHT.fullmatch(stored)
            return (f"{match[1]}.weight", _ROLES[match[2]]) if match else (stored, CODES)
        match = _AFTER_NAME.fullmatch(stored)
        return (match[1], _ROLES[match[2]]) if match else (stored, CODES)

    def ignores(self, stored: str) -> bool:
        """Activations and KV keep more bits than the scheme would give them, so they need no scales."""
        return bool(_UNUSED.fullmatch(stored))

    def likely_format(self, weight: Weight) -> Format | None:
        """Going by the config alone. An entry names whole parts of a path: "gate" is a router, not gate_proj."""
        module, kind = weight.tensors[0][0].removesuffix(".weight"), self.kinds[0]
        is_listed = any(fnmatchcase(f".{module}.", f"*.{_as_glob(each)}.*") for each in self.skipped)
        if weight.is_sensitive or is_listed or (self.method == "mxfp4" and not weight.expert):
            return None
        return kind.format(weight.inputs, wide=kind.codes != "fp4" and self.method != "compressed-tensors")


def place_of(stored: str, naming: Naming, scheme: Scheme | None, has: Callable[[str], bool]) -> tuple[str, str]:
    """Our name for a checkpoint's tensor, or for the quantized one that it is part of, and its role there.

    `has` says whether the model has a tensor, fused or not.
    """
    name, role = scheme.split(stored) if scheme else (stored, CODES)
    name = naming.ours(name)
    if name.endswith("_proj.weight") and not has(name) and has(stacked := name.removesuffix(".weight")):
        return stacked, role  # as compressed-tensors names a layer's experts
    matrix = name.removesuffix("bias") + "weight"
    is_idle = scheme and scheme.method == "gptq" and name.endswith(".bias") and not has(name) and has(matrix)
    return (matrix, IDLE_BIAS) if is_idle else (name, role)


def _as_glob(entry: str) -> str:
    """Near enough for the regular expressions that are in use, and no config can make it slow."""
    if not entry.startswith("re:"):
        return entry.strip(".")
    return (entry[3:] + ".*").replace("$.*", "").replace(".*", "*").replace("\\", "").lstrip("^")
