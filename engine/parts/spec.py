"""A whole model. Whatever depends on its shape walks this, and knows no family."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

from engine.identity import digest_of
from engine.parts.attention import Attention
from engine.parts.latent import LatentAttention
from engine.parts.naming import EMBEDDING, HEAD, Fused, Naming, Shape
from engine.parts.part import Norm, Part, Weight
from engine.parts.scheme import Scheme, place_of

Layer = tuple[Part, ...]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The fields that compare are those that decide the results."""

    vocab_size: int
    hidden_size: int
    inputs: tuple[Part, ...] = ()  # between the embedding and the first layer
    layers: tuple[Layer, ...]
    norm: Norm  # after the last layer
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    architecture: str = field(compare=False)
    intermediate_size: int = field(compare=False)  # as the config states it; draft heads are trained with it
    max_positions: int = field(compare=False)
    tied_embeddings: bool = field(compare=False)
    eos_token_ids: tuple[int, ...] = field(compare=False)
    naming: Naming = field(default=Naming(), compare=False)
    quantization: Scheme | None = field(default=None, compare=False)  # of the checkpoint
    # Multi-token prediction's, by the prefix of their tensors. Only a drafter runs them.
    prediction_layers: dict[str, Layer] = field(default_factory=dict, compare=False)
    stored_as: str = field(default="", compare=False)  # its `arithmetic`, if users' files know it by another

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def parts(self) -> list[Part]:
        return [*self.inputs, *(part for layer in self.layers for part in layer)]

    @property
    def attention(self) -> Attention:
        """The first layer's, or the nearest ordinary one. Draft heads take their shape from it."""
        first = next(part for part in self.parts if isinstance(part, Attention | LatentAttention))
        return first if isinstance(first, Attention) else first.ordinary

    @property
    def embedding(self) -> Weight:
        return Weight(((EMBEDDING, (self.vocab_size, self.hidden_size)),), use=0, by_token=True)

    @property
    def head(self) -> Weight:
        return Weight(((HEAD, (self.vocab_size, self.hidden_size)),), by_token=True)

    @cached_property
    def weights(self) -> list[Weight]:
        """All but the output layer, which may be the embedding."""
        return [self.embedding, *(each for part in self.parts for each in part.weights()), self.norm.weight]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the tensors that a checkpoint must hold, under our names and none fused."""
        weights = self.weights + ([] if self.tied_embeddings else [self.head])
        return {name: shape for each in weights for name, shape in each.tensors}

    @cached_property
    def fused(self) -> dict[str, Fused]:
        return {name: fused for part in self.parts for name, fused in part.fused().items()}

    def ignores(self, stored: str) -> bool:
        """Whether a checkpoint's tensor is of no use."""
        return self.naming.ignores(stored) or bool(self.quantization and self.quantization.ignores(stored))

    def place_of(self, stored: str) -> tuple[str, str]:
        return place_of(stored, self.naming, self.quantization, lambda name: name in self.shapes or name in self.fused)

    @property
    def page_width(self) -> int:
        """Numbers stored for each token."""
        return self.rank_page_width(1)

    def rank_page_width(self, ranks: int) -> int:
        """Those that each of so many tensor-parallel ranks stores."""
        return sum(part.cache.stored // part.cache.sharers(ranks) for part in self.parts)

    @property
    def rotation_width(self) -> int:
        """Numbers for each position, in all its tables."""
        tables = {part.cache.table for part in self.parts if part.cache.table}
        return sum(rope.width(head_dim) for rope, head_dim in tables)

    def check_ranks(self, attention_ranks: int, mlp_ranks: int) -> None:
        for part in self.parts:
            part.check(attention_ranks, mlp_ranks)

    @cached_property
    def arithmetic(self) -> str:
        """What decides the results, beyond the weights. A new field changes it only where it is not the default."""
        return self.stored_as or digest_of(*((path, value) for path, value, is_set in _facts(self) if is_set))

    def differences(self, other: "ModelSpec") -> list[str]:
        """In words, once for each name."""
        ours = {path: value for path, value, _ in _facts(self)}
        found = [(path, value) for path, value, _ in _facts(other) if ours.get(path, value) != value]
        words = {path[-1]: f"{'.'.join(path)} is {value}, not {ours[path]}" for path, value in reversed(found)}
        return list(reversed(words.values()))


def _facts(value: Any, *path: str) -> Iterator[tuple[tuple[str, ...], object, bool]]:
    """Each plain value inside a spec: where it is, itself, and whether it differs from its default."""
    if is_dataclass(value):
        yield path, type(value).__name__, True
        for each in fields(value):
            inner = getattr(value, each.name)
            if each.compare:
                is_default = each.default is not MISSING and inner == each.default
                yield from (
                    (at, fact, is_set and not is_default) for at, fact, is_set in _facts(inner, *path, each.name)
                )
    elif isinstance(value, tuple):
        yield (*path, "length"), len(value), True
        for index, inner in enumerate(value):
            yield from _facts(inner, *path, str(index))
    else:
        yield path, value, True
