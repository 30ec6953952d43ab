"""How the tensors of a checkpoint or an update map onto those that a spec's parts name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Cut(NamedTuple):
    rows: slice
    expert: int | None = None  # in the first dimension, which is taken first
    transposed: bool = False  # before the rows are taken
    groups: int = 1  # the rows are taken from each of so many equal runs


class Fused(NamedTuple):
    """A stored tensor, and where each of ours lies in it."""

    shape: Shape
    cuts: Mapping[str, Cut]


def stacked(tensors: tuple[tuple[str, Shape], ...], groups: int = 1) -> Fused:
    """Each below the one before. With `groups`, they take so many turns."""
    cuts, rows = {}, 0
    for name, shape in tensors:
        cuts[name], rows = Cut(slice(rows, rows + shape[0] // groups), groups=groups), rows + shape[0] // groups
    return Fused((rows * groups, *tensors[0][1][1:]), cuts)


@dataclass(frozen=True)
class Naming:
    renames: tuple[tuple[str, str], ...] = ()  # a pattern and its replacement, in turn
    ignored: tuple[str, ...] = ()  # patterns for the start of a name, once it is renamed

    def ours(self, name: str) -> str:
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name, count=1)
        return name

    def ignores(self, name: str) -> bool:
        """Older checkpoints and trainers also carry RoPE's frequencies, which the config already fixes."""
        return name.endswith(".inv_freq") or any(re.match(pattern, self.ours(name)) for pattern in self.ignored)
