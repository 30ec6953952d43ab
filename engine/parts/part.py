"""What each kind of part says: its tensors, how ranks divide it, what it caches and costs, and how it runs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeVar

from engine.activation import SILU, Activation
from engine.parts.naming import Fused, Shape
from engine.parts.rope import Rope

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from engine.device.buffers import Batch
    from engine.device.interface import Device, Matrix
    from engine.device.low_rank import LowRank

T = TypeVar("T")
Axis = Literal["attention", "mlp"]  # which of a rank's two splits divides something


class HeadRows(NamedTuple):
    """Some of each head's rows of a tensor."""

    of: int  # rows in a head
    start: int
    stop: int
    transposed: bool = False  # each head's piece by itself

    def taken_from(self, tensor: Tensor) -> Tensor:
        pieces = tensor.unflatten(0, (-1, self.of))[:, self.start : self.stop]
        return (pieces.mT if self.transposed else pieces).flatten(0, 1)


@dataclass(frozen=True)
class Weight:
    """One matrix or vector on a device: some tensors, each below the one before."""

    tensors: tuple[tuple[str, Shape], ...]
    axis: Axis | None = None  # its ranks divide each tensor's rows
    gated: bool = False  # the tensors are a gate and an up projection
    expert: tuple[int, int] | None = None  # which of how many; the ranks of `axis` then divide these, not rows
    use: float = 1.0  # the share of tokens that are multiplied by it
    by_token: bool = False  # it has a row for each token of the vocabulary
    offset: float = 0.0  # added to a vector
    by_head: HeadRows | None = None  # it is only these, for `linear_by_head`

    @property
    def is_matrix(self) -> bool:
        return len(self.tensors[0][1]) == 2

    @property
    def inputs(self) -> int:
        return self.tensors[0][1][-1]

    @property
    def expert_kin(self) -> tuple[str, str] | None:
        """Its name before and after its expert's number, which the same matrix of the layer's other experts shares."""
        return self.tensors[0][0].rpartition(f".{self.expert[0]}.")[::2] if self.expert else None

    @property
    def is_sensitive(self) -> bool:
        """To rounding. Those that ranks do not divide are: embeddings, output layers, routers and bottlenecks."""
        return not self.axis

    @property
    def numbers(self) -> int:
        stored, rows = sum(math.prod(shape) for _, shape in self.tensors), self.by_head
        return stored // rows.of * (rows.stop - rows.start) if rows else stored


def weight(name: str, *shape: int, axis: Axis | None = None) -> Weight:
    return Weight(((name, shape),), axis)


@dataclass(frozen=True)
class Norm:
    """RMS norm."""

    name: str
    size: int
    eps: float
    offset: float = 0.0  # added to the stored weights

    @property
    def weight(self) -> Weight:
        return Weight(((self.name, (self.size,)),), offset=self.offset)


def weights_of(*each: Weight | Norm | None) -> list[Weight]:
    return [one.weight if isinstance(one, Norm) else one for one in each if one]


@dataclass(frozen=True)
class Buffer:
    """Numbers for each token of a step. Parts that ask for equal buffers take turns with one."""

    name: str
    width: int
    rounded: bool = False  # only matrices read it
    pooled: bool = False  # it holds the tokens of all the data-parallel ranks
    split: bool = False  # a rank holds the columns of its own heads
    rows: int = 1  # for each token
    by_rows: bool = False  # ranks exchange its rows, not its columns
    in_gpu_kernel: bool = False  # a GPU's kernel allocates it, and other devices do without


def residual(width: int) -> Buffer:
    return Buffer("residual", width)


class Scan(NamedTuple):
    """Of a cache's numbers, those spent on every position to choose `top_k`. The rest are spent on the chosen alone."""

    top_k: int
    read: int
    products: int


class Cache(NamedTuple):
    """Numbers for each position, over all ranks."""

    stored: int = 0
    read: int = 0  # by each later token that sees it
    products: int = 0  # likewise
    window: int = 0  # a token sees this many positions; 0 is all
    table: tuple[Rope, int] | None = None  # of rotations, for heads of this size
    replicated: bool = False  # each tensor-parallel rank stores and reads all of it
    scan: Scan | None = None
    # These are not for each position.
    state: int = 0  # of a sequence's recurrent state, which tensor-parallel ranks divide
    whole_state: int = 0  # more of it, which each of them holds
    row_numbers: int = 0  # that a row keeps for each draft, until it is accepted

    def sharers(self, ranks: int) -> int:
        """How many of so many tensor-parallel ranks divide it."""
        return 1 if self.replicated else ranks


class Linear(Protocol):
    """`Device.linear` with one weight, and with what each row's adapter adds to it."""

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        count: Tensor,
        bias: Tensor | None = None,
        add: bool = False,
        scale: float = 1.0,
        activation: Activation = SILU,
    ) -> None: ...


class Stack(Protocol):
    """What a part is bound to: one rank's weights, pages and activations."""

    device: Device
    batch: Batch
    first: int  # the layer's first visible position
    drafts: int  # the most in a span

    def matrix(self, weight: Weight) -> Matrix: ...

    def linear(self, weight: Weight) -> Linear: ...

    def linear_by_head(self, weight: Weight) -> Callable[[Tensor, Tensor, Tensor], None]:
        """Likewise. The result takes `out`, `x` and `count`."""

    def embed(self, weight: Weight) -> Callable[[Tensor], None]: ...

    def deltas(self, first: list[Weight], experts: int, count: Tensor) -> tuple[LowRank, LowRank] | None:
        """For `Device.run_experts`, given the matrices of this rank's first expert."""

    def vector(self, weight: Weight | Norm) -> Tensor: ...

    def ones(self, size: int) -> Tensor: ...

    def buffer(self, buffer: Buffer) -> Tensor: ...

    def pages(self, name: str, width: int) -> Tensor:
        """Room in every page for `width` numbers per token. The same name gives the same room."""

    def state(self, name: str, width: int, whole: bool = False) -> Tensor:
        """Room in every rolling page for `width` float32 numbers: this rank's run of all, unless it is the `whole`."""

    def per_row(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """New room for each row, in float32 by default. It is not cleared between requests."""

    def rotation(self, rope: Rope, head_dim: int) -> Tensor: ...

    def once(self, key: Hashable, make: Callable[[], T]) -> T: ...

    def ranks(self, axis: Axis) -> int: ...

    def own(self, axis: Axis, size: int) -> slice: ...

    def gather_columns(self, axis: Axis, x: Tensor, count: Tensor) -> None:
        """Give every rank the columns of `x` that the others have computed."""

    def gather_rows(self, x: Tensor, edges: Tensor, per_token: int) -> None:
        """The same for rows, among the MLP's ranks."""

    def pooled(self, run: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
        """Has `run(x, count)` take the tokens of all the data-parallel ranks."""


class Bound(NamedTuple):
    # Takes the residual, its live rows, and whether those are the batch's outputs alone. Updates the residual.
    run: Callable[[Tensor, Tensor, bool], None]
    # Comes first, and fills the cache for every token. Takes the residual, or what the part reads in its place.
    store: Callable[[Tensor], None] = lambda x: None


class Piece(ABC):
    """A part, or something inside one."""

    @abstractmethod
    def weights(self) -> list[Weight]: ...

    def fused(self) -> Mapping[str, Fused]:
        """Tensors that a checkpoint may have in place of several of `weights`."""
        return {}

    def buffers(self) -> Iterable[Buffer]:
        return ()

    def gathered(self) -> Iterable[Buffer]:
        """What several ranks exchange, in one collective each."""
        return ()

    def check(self, attention_ranks: int, mlp_ranks: int) -> None:  # noqa: B027
        """Raises LaunchError if so many ranks cannot divide it."""


class Part(Piece):
    """One step of a layer. Only a layer's first part may have a cache."""

    axis: Axis = "attention"

    @property
    def cache(self) -> Cache:
        return Cache()

    @abstractmethod
    def bind(self, stack: Stack) -> Bound: ...
