"""What operators and trainers were told had succeeded, and so must outlive a router; and the store that has it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from disagg import wire
from disagg.staging import StagedAdapter
from disagg.weights.errors import UpdateFailed
from engine.machine.memory import MemoryTag
from engine.settings import Role

MOST_DRAINS = 1024  #: Drains, and changed roles, that are remembered, since a killed worker never says that it has gone

_LASTING = "weights", "origin", "paused", "drained", "has_buckets", "roles", "released", "adapters", "launched_adapters"

Steps = Iterator[None]  # yields while it waits


class Origin(Struct, frozen=True):
    """What the workers had been launched with, as parts of their identity."""

    model: str
    checkpoint: str


class Adapters(NamedTuple):
    """The ids of their contents, by name."""

    served: dict[str, str]
    launched: dict[str, str]  # what --lora-paths last gave, which calls may since have replaced or unloaded

    def without(self, names: Collection[str]) -> "Adapters":
        return self._replace(served={name: id for name, id in self.served.items() if name not in names})

    def forgetting(self, names: Collection[str]) -> "Adapters":
        """As if no launch had given these. What a call has since put under such a name stays."""
        unchanged = [name for name in names if self.served.get(name) == self.launched.get(name)]
        launched = {name: id for name, id in self.launched.items() if name not in names}
        return Adapters(self.without(unchanged).served, launched)

    def outdated(self, given: Mapping[str, str], routers: Collection["RouterStatus"]) -> list[str]:
        """What a launch with these in --lora-paths forgets, before workers ask for files that may be gone.

        Content stays until it is replaced if a router is serving it. A launch without the flag leaves all to routers
        that have it, so a fleet loses those adapters when its last router drops the flag.
        """
        if not given and any(each.has_lora_paths for each in routers):
            return []
        is_served = any(each.state != "starting" for each in routers)
        return [name for name, id in self.launched.items() if name not in given or not (is_served or given[name] == id)]


class Desired(Struct, frozen=True, omit_defaults=True):
    """It has every field of `wire.State`."""

    weights: wire.Weights = wire.Weights()
    origin: Origin | None = None  # once `weights` are not the default
    paused: bool = False
    drained: tuple[str, ...] = ()  # workers' ids, oldest first
    has_buckets: bool = False  # some were acknowledged, and are neither served nor known by their trainer to be lost
    roles: dict[str, Role] = {}
    released: tuple[MemoryTag, ...] = ()
    adapters: dict[str, str] = {}
    launched_adapters: dict[str, str] = {}

    # The rest is only for other routers to see.
    serial: wire.Serial = 0
    flushes: wire.Serial = 0
    ticket: str | None = field(default=None, name="staging")
    retractions: wire.Serial = 0
    aborts: wire.Serial = 0
    pauses: wire.Serial = 0  # each puts off the end of a pause, or the alarm of a release, whose trainer is silent
    updater: str = ""  # the router that has a trainer's open update
    strays: wire.Serial = 0  # buckets that did not get into that update, since its router last looked

    @property
    def state(self) -> wire.State:
        return wire.State(**{name: getattr(self, name) for name in wire.State.__struct_fields__})

    @property
    def lasting(self) -> "Desired":
        """What a router that is alone must save."""
        return Desired(**{name: getattr(self, name) for name in _LASTING})

    @property
    def format_version(self) -> int:
        """The earliest that holds it. So the last release can share a store, or go on from one, until it could not."""
        has_adapters = self.adapters or self.launched_adapters or isinstance(self.state.staging, StagedAdapter)
        return 2 if self.released or has_adapters else 1

    def lost_file(self, has: Callable[[str], bool]) -> tuple[str, str] | None:
        """One that a host lacks, and what it holds. A launch stages its own adapters again, or unloads them."""
        needed = [(self.weights.file, f"updated weights {self.weights.version!r}")] if self.weights.file else []
        for name, id in self.adapters.items():
            if id != self.launched_adapters.get(name):
                needed.append((id, f"weights of the adapter {name!r}"))
        return next((each for each in needed if not has(each[0])), None)

    def __str__(self) -> str:
        parts = {
            f"the {'updated' if self.weights.file else 'launch'} weights {self.weights.version!r}": True,
            "generation paused": self.paused,
            f"{' and '.join(self.released)} released": self.released,
            f"{len(self.drained)} drained workers": self.drained,
            f"{len(self.roles)} changed roles": self.roles,
            f"{len(self.adapters)} adapters": self.adapters,
            "an unfinished update": self.has_buckets,
        }
        return ", ".join(part for part, applies in parts.items() if applies)


class Standing(Struct, frozen=True, omit_defaults=True):
    """How far a router, and every rank that it has in service, has followed."""

    serial: int = 0
    prepared: wire.Prepared | None = None  # their verdict on the staged file; it has no digest if there is no rank


class StateStore(Protocol):
    """One router's view of it. Whenever a step could go on, or the view changes, it calls `Fleet.wake`."""

    desired: Desired  # as last read or saved: it may lag, and goes back if a shared store is wiped or restored
    is_fresh: bool  # the operator asked to start from the launch weights, whatever the workers have
    is_shared: bool  # with other routers

    def lock(self) -> Steps:
        """Until this router holds the lock, and its view is current. Raises StoreUnavailable."""

    def unlock(self) -> None: ...

    def commit(self, desired: Desired) -> Steps:
        """All or nothing, and only if the lock has been held all along. Raises UpdateFailed, of any kind."""

    def publish(self, standing: Standing) -> None: ...

    def peers(self) -> Mapping[str, Standing]:
        """The other routers that have a lease. Raises StoreUnavailable."""


class Unshared(ABC):
    """The part of a store that a router which is alone does not need."""

    is_shared = False

    @abstractmethod
    def save(self, desired: Desired) -> None:
        """All or nothing. Raises OSError."""

    def commit(self, desired: Desired) -> Steps:
        try:
            self.save(desired)
        except OSError as error:
            raise UpdateFailed(str(error)) from None
        yield from ()

    def lock(self) -> Steps:
        yield from ()

    def unlock(self) -> None:
        return

    def publish(self, standing: Standing) -> None:
        return

    def peers(self) -> Mapping[str, Standing]:
        return {}


class RouterStatus(Struct, frozen=True):
    id: str  # new at each launch
    url: str
    host: str
    release: str
    state: str  # starting, ready or stopping
    open_requests: int
    weight_version: str
    has_lora_paths: bool = False
