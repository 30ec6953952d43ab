"""What operators and trainers were told had succeeded, and so must outlive the router."""

from typing import Protocol

from msgspec import Struct

from disagg import wire

MOST_DRAINS = 1024  #: Drains that are remembered, since a killed worker never says that it has gone


class Origin(Struct, frozen=True):
    """What the workers had been launched with, as parts of their identity."""

    model: str
    checkpoint: str


class Desired(Struct, frozen=True):
    weights: wire.Weights = wire.Weights()
    origin: Origin | None = None  # once `weights` are not the default
    paused: bool = False
    drained: tuple[str, ...] = ()  # workers' ids, oldest first
    has_buckets: bool = False  # some were acknowledged, and are neither served nor known by their trainer to be lost


class StateStore(Protocol):
    desired: Desired
    is_fresh: bool  # the operator asked to start from the launch weights, whatever the workers have

    def save(self, desired: Desired) -> None:
        """All or nothing. Raises OSError."""
