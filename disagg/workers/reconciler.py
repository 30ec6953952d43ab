"""Brings a rank to the state that the routers want. No I/O and no clock."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from disagg import wire
from disagg.staging import StagedAdapter, StagedWeights, Staging
from disagg.transfer.links import KvLinks
from engine.errors import LaunchError
from engine.loop import OnWait
from engine.machine.memory import MemoryTag
from engine.schedule.scheduler import Scheduler


class Download(Protocol):
    staging: Staging
    result: wire.Prepared | None

    @property
    def path(self) -> Path: ...

    def advance(self, now: float) -> None: ...

    def receive(self, chunk: wire.WeightBytes) -> None: ...

    def close(self) -> None: ...


StartDownload = Callable[[Staging], Download]


class Executor(Protocol):
    released: set[MemoryTag]


class Memory(Protocol):
    """What a state changes on the device."""

    @property
    def executor(self) -> Executor: ...

    def replace_weights(self, path: Path, digest: str, on_wait: OnWait) -> None: ...

    def release_memory(self, tag: MemoryTag, on_wait: OnWait) -> None: ...

    def resume_memory(self, on_wait: OnWait) -> None: ...


class Reconciler:
    """Ranks that vote together enter a state at the same step, once each has offered it."""

    def __init__(self, scheduler: Scheduler, download: StartDownload) -> None:
        self._scheduler, self._download = scheduler, download
        self._state = self._wanted = wire.State(serial=0)
        self._loaded: Download | None = None  # kept for workers that join later
        self._next: Download | None = None

    @property
    def state(self) -> wire.State:
        return self._state

    @property
    def wanted(self) -> wire.State:
        return self._wanted

    @property
    def applied(self) -> wire.AppliedState:
        return wire.AppliedState(self._state.serial, self._state.weights, self._next.result if self._next else None)

    def applied_for(self, told: int) -> wire.AppliedState:
        """For a router whose last heartbeat had this serial."""
        return self.applied if told == self._wanted.serial else replace(self.applied, heard=self._wanted)

    @property
    def is_preparing(self) -> bool:
        return bool(self._next and not self._next.result)

    @property
    def offer(self) -> wire.State | None:
        """The state that this rank is ready to enter."""
        weights = self._wanted.weights
        has_weights = weights.file == self._state.weights.file or self.applied.prepared == _passed(weights)
        return self._wanted if has_weights and self._wanted.serial != self._state.serial else None

    def hear(self, state: wire.State) -> None:
        """From any router. One that names older weights has lost its state, and is about to adopt ours."""
        if state.serial > self._wanted.serial and not self._wanted.weights.is_newer_than(state.weights):
            self._wanted = state

    def receive(self, chunk: wire.WeightBytes) -> None:
        if self._next:
            self._next.receive(chunk)

    def advance(self, now: float, between_steps: bool) -> None:
        """Raises LaunchError if this rank cannot get the weights that the fleet already serves."""
        weights = self._wanted.weights
        is_behind = weights.file != self._state.weights.file
        if is_behind and not weights.file:
            version = self._state.weights.version
            raise LaunchError(f"this worker's weights {version!r} are from before a --fresh launch; start it again")
        wanted = StagedWeights(weights.file) if is_behind and weights.file else self._wanted.staging
        if isinstance(wanted, StagedAdapter):  # which is for the shelf
            wanted = None
        if between_steps and wanted != (self._next and self._next.staging):  # during a step, an offer rests on it
            if self._next:
                self._next.close()
            self._next = self._download(wanted) if wanted else None
        if self._next:
            self._next.advance(now)
            result = self._next.result
            if is_behind and self._next.staging == wanted and result and result != _passed(weights):
                why = result.error or "their bytes differ"
                raise LaunchError(f"cannot get the weights {weights.version!r}: {why}; {wire.HOW_TO_START_AFRESH}")

    def enter(self, state: wire.State, memory: Memory, links: KvLinks, on_wait: OnWait) -> None:
        """`state` was offered at the last step, and no step is in flight.

        Memory comes back only once none is released, so weights that are updated meanwhile are loaded only once.
        """
        freed = set(memory.executor.released)
        for tag in [each for each in state.released if each not in freed]:
            if tag == "kv_cache":
                links.let_go_of_pools()
            memory.release_memory(tag, on_wait)
        if state.weights.file != self._state.weights.file:
            assert self._next
            memory.replace_weights(self._next.path, state.weights.digest, on_wait)
            if self._loaded:
                self._loaded.close()
            self._loaded, self._next = self._next, None
        if freed and not state.released:
            memory.resume_memory(on_wait)
            if "kv_cache" in freed:
                links.take_pools()
        if state.flushes != self._state.flushes:
            self._scheduler.cache.forget()
        self._scheduler.paused, self._state = state.paused or bool(state.released), state

    def close(self) -> None:
        for download in (self._loaded, self._next):
            if download:
                download.close()


def _passed(weights: wire.Weights) -> wire.Prepared:
    return wire.Prepared(weights.file or "", weights.digest)
