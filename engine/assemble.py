"""Builds an engine from settings: device, weights, pool, executor, scheduler and loop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine.cache.workspace import Workspace
from engine.device import open_device
from engine.device.interface import Device
from engine.errors import LaunchError
from engine.execute.executor import DeviceExecutor
from engine.families.config import load_config
from engine.layers.decoder import Decoder
from engine.limits import Limits
from engine.loop import Loop, OnWait, vote_alone
from engine.lora.adapters import Adapters
from engine.lora.deltas import Deltas
from engine.lora.slots import Slots
from engine.machine.memory import MemoryTag, return_freed_memory
from engine.parallel.group import RankGroup
from engine.parallel.tensor_parallel import LeadingExecutor
from engine.parts.cache_layout import cache_layout
from engine.parts.spec import ModelSpec
from engine.schedule.scheduler import Scheduler
from engine.settings import Settings
from engine.sizing import size_rank
from engine.spec.choose import choose_drafter
from engine.spec.drafter import DrafterSource
from engine.trace.chrome import ChromeTracer
from engine.trace.tracer import NO_TRACER
from engine.weights.checkpoint import Checkpoint, OnRead
from engine.weights.files import model_folder
from engine.weights.live import LiveWeights
from engine.weights.loader import Loader
from engine.weights.sharding import WHOLE, Sharding, Split


@dataclass(frozen=True)
class Engine:
    folder: Path
    config: ModelSpec
    weights: LiveWeights
    limits: Limits
    device: Device
    executor: DeviceExecutor
    scheduler: Scheduler
    loop: Loop
    adapters: Adapters

    def close(self) -> None:
        self.loop.tracer.close()
        self.device.close()

    def progress(self) -> int:
        """Grows with each kernel, each grammar mask, and each tensor of an update or an adapter."""
        filled = self.executor.slots.progress if self.executor.slots else 0
        return self.device.progress() + self.scheduler.masks_built + self.weights.tensors_loaded + filled

    def replace_weights(self, path: Path, digest: str, on_wait: OnWait) -> None:
        """Take a checkpoint that `weights.examine` has passed. The loop must be settled."""
        self.weights.adopt(path, digest)
        if "weights" not in self.executor.released:
            self._load_weights(False, on_wait)
        self.scheduler.change_weights(self.weights.identity.digest)

    def check_memory(self, releasing: MemoryTag | None, on_read: OnRead) -> None:
        """Raises LaunchError unless that could be released and come back. None asks about what has been."""
        if not self.device.can_release:
            raise LaunchError("a GPU's memory can be released only if its worker has --enable-memory-saver")
        if releasing == "weights" or (not releasing and "weights" in self.executor.released):
            self.weights.check_sources(on_read)

    def release_memory(self, tag: MemoryTag, on_wait: OnWait) -> None:
        """The loop must be settled, and take no step until `resume_memory`."""
        if tag == "kv_cache":
            self.scheduler.vacate()
        self.executor.release(tag, on_wait)

    def resume_memory(self, on_wait: OnWait) -> None:
        """All that was released. A LaunchError must end the process."""
        lacks_weights = "weights" in self.executor.released
        self.executor.resume()
        if lacks_weights:
            self._load_weights(True, on_wait)

    def _load_weights(self, restores: bool, on_wait: OnWait) -> None:
        self.executor.wait_until_idle(on_wait)
        path, digest = self.weights.update or (None, "")
        with self.executor.loading(path, digest, restores) as tensors:
            self.weights.load(tensors, digest, restores, on_wait)


def assemble(
    settings: Settings,
    progress: Callable[[float], object] = lambda fraction: None,
    source: DrafterSource | None = None,
    group: RankGroup | None = None,
    name: str = "",
    keep_alive: Callable[[int], object] = lambda progress: None,
) -> Engine:
    """Raises LaunchError, before reading weights wherever it can.

    `source` replaces the settings' drafter. Only a rank with a `name` writes the settings' trace. `keep_alive` gets
    the progress of the engine, or of its group, while a step waits for its adapters.
    """
    read = total = 0

    def on_read(numbers: int) -> None:
        nonlocal read
        if total:  # sizing reads a few tensors first
            read += numbers
            progress(min(1.0, read / total))

    folder = model_folder(settings.model.model_path)
    config, checkpoint = load_config(folder), Checkpoint(folder, on_read)
    sharding = _sharding(settings, group)
    sharding.check(config)
    source = source or choose_drafter(settings.speculation, config, folder, on_read)
    device = open_device(settings.compute, settings.parallel)
    try:
        if group and not device.splits_exactly:
            raise LaunchError(f"the {device.name} device cannot share a model among ranks exactly; use --device cpu")
        loader = Loader(device, checkpoint, config, sharding)
        layout = cache_layout(config, sharding.attention.ranks, source.page_width)
        limits = size_rank(settings, loader, source, layout, group)
        total = sum(each.numbers for each in [checkpoint, *source.checkpoints])
        space, adapters = Workspace(device, limits, layout), Adapters(loader, limits, folder)
        slots = Slots(space, loader, adapters, group, lambda: keep_alive((group or engine).progress()))
        target = Decoder(space, loader.decoder(), is_target=True, deltas=Deltas(slots))
        drafter = source.load(target)
        return_freed_memory()
        weights = LiveWeights(loader, drafter.weights, limits.page_size)
        path, most_bytes = settings.observability.profile, settings.observability.profile_megabytes * 10**6
        tracer = ChromeTracer(path, most_bytes, name, device) if path and name else NO_TRACER
        parts = target, drafter, settings.compute, settings.speculation, tracer
        if group and group.rank == 0 and not sharding.pools_tokens:
            executor: DeviceExecutor = LeadingExecutor(*parts, group)
        else:
            executor = DeviceExecutor(*parts, group.watchdog) if group else DeviceExecutor(*parts)
    except BaseException:
        device.close()
        raise
    reuses_pages, overlaps = not settings.cache.disable_radix_cache, not settings.schedule.disable_overlap_schedule
    scheduler = Scheduler(
        limits, weights.identity.digest, source.draft_length(limits), reuses_pages, device.shares_cores, adapters
    )
    loop = Loop(scheduler, executor, overlaps, group.vote if group and sharding.pools_tokens else vote_alone, tracer)
    engine = Engine(folder, config, weights, limits, device, executor, scheduler, loop, adapters)
    return engine


def _sharding(settings: Settings, group: RankGroup | None) -> Sharding:
    if not group:
        return WHOLE
    split = Split(group.rank, group.size)
    return Sharding(group, attention=Split() if settings.parallel.pools_tokens else split, mlp=split)
