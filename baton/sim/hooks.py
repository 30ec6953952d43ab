"""Where a test or a fault watches a simulated fleet, and interferes. Ranks are given by name."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple

from baton.sim.clock import Clock
from baton.sim.layout import Batch
from disagg import wire
from disagg.tiers.interface import Tier
from engine.schedule.sequence import Sequence


class StepReport(NamedTuple):
    rank: str
    batch: Batch
    requests: list[str]  # those that it committed work for, by their ids on the wire: sorted, and each once


class Hooks(NamedTuple):
    on_step: Callable[[StepReport], object] | None = None
    on_admit: Callable[[str, Sequence], object] = lambda rank, seq: None
    on_last_vote: Callable[[str], object] = lambda rank: None  # of a group's ranks
    shares_cores: Callable[[], bool] = lambda: False
    # Takes a sender, a receiver and a message, and gives a delay for each copy that arrives. The first holds up its
    # connection, and the others come out of order.
    tamper: Callable[[str, str, wire.Message | wire.Refused], abc.Sequence[float]] = lambda *message: (0.0,)
    open_tiers: Callable[[Clock], list[Tier]] = lambda clock: []  # for each new rank


NO_HOOKS = Hooks()
