"""Applies the rules of `budget` to one rank's models, device and group, before any weights are loaded."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from engine.budget import (
    ROTATION_WIDTH,
    Footprint,
    fit_limits,
    host_memory,
    output_bytes,
    scratch_bytes,
    step_token_bytes,
    weight_sharers,
)
from engine.errors import LaunchError
from engine.limits import GIB, GPU_DEFAULTS, Limits
from engine.lora import sites
from engine.machine.memory import available_memory
from engine.parallel.group import RankGroup
from engine.parts.cache_layout import STATE_BYTES, CacheLayout, cache_layout
from engine.settings import Settings, flag_of
from engine.spec.drafter import DrafterSource
from engine.weights.loader import Loader
from engine.weights.sharding import Sharding, Split

log = logging.getLogger(__name__)

_FEW_REQUESTS = 32
_MOST_GPUS = 16


def size_rank(
    settings: Settings, loader: Loader, source: DrafterSource, layout: CacheLayout, group: RankGroup | None
) -> Limits:
    device, config, sharding = loader.device, loader.config, loader.sharding
    memory, sharers, weights = _own_share(settings, loader, source)
    if group:  # its pools must be alike, so it goes by its poorest rank and its largest weights
        shares = list(map(json.loads, group.rendezvous.exchange("memory", json.dumps([memory, sharers, weights]))))
        memory, sharers, _ = min(shares, key=lambda share: share[0] / share[1])
        weights = max(share[2] for share in shares)
    footprint = _footprint(settings, loader, source, weights, layout)
    try:
        limits = fit_limits(settings, config.max_positions, source.most_steps, footprint, memory, sharers)
    except LaunchError as error:
        if footprint.on_gpu and (advice := next(_set_ups_that_fit(settings, loader, source, memory, sharers), None)):
            raise LaunchError(f"{error}. This fits: {advice}") from None
        raise
    if sharding.pools_tokens:
        limits = replace(limits, pooled_rank=sharding.mlp.rank, pooled_ranks=sharding.mlp.ranks)
    slots = limits.adapters * limits.pooled_ranks * limits.adapter_bytes * limits.reserves_adapters
    device.reserve(footprint.without_pages(limits, settings.speculation) + footprint.of_pages(limits) + slots)
    if not settings.model.context_length and limits.context_length < config.max_positions:
        log.warning("context length is %d, what the KV pool holds", limits.context_length)
    if limits.rolling_pages:
        held = "recurrent states and snapshots" if limits.recurrent else "pages of sliding windows"
        size = limits.rolling_pages * footprint.per_rolling_page / 2**20
        log.info("beside the KV pool, %d %s take up to %.1f MiB", limits.rolling_pages, held, size)
    if slots:
        log.info("adapters take %.1f MiB, and each may have %.1f", slots / 2**20, limits.adapter_bytes / 2**20)
    return limits


def _footprint(
    settings: Settings, loader: Loader, source: DrafterSource, weights: int, layout: CacheLayout
) -> Footprint:
    device, config, on_gpu = loader.device, loader.config, loader.device.own_memory is not None
    rank, reserves = settings.lora.max_lora_rank, settings.lora.reserves
    for_adapters = sites.scratch_bytes(config, loader.sharding, rank) if on_gpu and reserves else 0
    return Footprint(
        weights=weights,
        per_page_token=layout.page_width * device.dtype.itemsize,
        per_step_token=step_token_bytes(config, settings, on_gpu) + for_adapters,
        per_output=output_bytes(config.vocab_size, settings.speculation, on_gpu),
        on_gpu=on_gpu,
        rotation_width=max(config.rotation_width, ROTATION_WIDTH),
        per_rolling_page=layout.rolling_bytes(settings.cache.page_size, device.dtype.itemsize),
        window=layout.window,
        per_draft=layout.row_numbers * STATE_BYTES,
        scratch=scratch_bytes(config, on_gpu),
        per_adapter=sites.slot_numbers(config, loader.sharding, lambda name: rank) * device.dtype.itemsize,
    )


def _weight_bytes(loader: Loader, source: DrafterSource, sharding: Sharding) -> int:
    return loader.weight_bytes(sharding) + loader.drafter_bytes(source.checkpoints)


def _own_share(settings: Settings, loader: Loader, source: DrafterSource) -> tuple[int, int, int]:
    """Bytes, how many ranks share them, and how many bytes of weights this rank answers for."""
    device, weights = loader.device, _weight_bytes(loader, source, loader.sharding)
    # What another worker has loaded is missing from the free memory, and must not be paid for twice.
    loaded = loader.weight_bytes(loader.sharding) if loader.is_loaded_on_host() else 0
    if device.room_to_share() >= (weights - loaded) * settings.parallel.group_size:
        weights //= weight_sharers(settings.parallel)
    memory, sharers = device.own_memory or host_memory(settings.parallel, available_memory(shared=loaded))
    return memory - _host_caches(settings, memory, sharers, on_gpu=bool(device.own_memory)), sharers, weights


def _host_caches(settings: Settings, memory: int, sharers: int, on_gpu: bool) -> int:
    """The bytes of `memory` that the ranks' host tiers will fill. Raises LaunchError if the host lacks them."""
    if not (size := settings.cache.kv_host_cache_size) or settings.cache.disable_radix_cache:
        return 0
    parallel = settings.parallel
    free, ranks = host_memory(parallel, available_memory()) if on_gpu else (memory, sharers)
    caches = ranks if parallel.pools_tokens else -(-ranks // parallel.tp_size)  # a follower has none
    if size * caches * GIB >= free:
        raise LaunchError(
            f"--kv-host-cache-size is {size:g} GiB for each of {caches} rank(s), but the host has {free / GIB:.2f} free"
        )
    return 0 if on_gpu else int(size * caches * GIB)


def _set_ups_that_fit(
    settings: Settings, loader: Loader, source: DrafterSource, memory: int, sharers: int
) -> Iterator[str]:
    """As flags, for a GPU to each rank. Those with the fewest GPUs come first."""
    config, alone = loader.config, {"prefill_workers": 0, "decode_workers": 1} if sharers > 1 else {}
    fraction = max(settings.cache.mem_fraction_static, GPU_DEFAULTS["mem_fraction_static"])
    requests = settings.schedule.max_running_requests, min(settings.schedule.max_running_requests, _FEW_REQUESTS)
    for ranks, rows in product(range(settings.parallel.group_size, _MOST_GPUS + 1), requests):
        wanted: dict[str, Any] = {"mem_fraction_static": fraction, "max_running_requests": rows, "tp_size": ranks}
        wanted |= {"dp_size": 1} if settings.parallel.pools_tokens else {}
        wanted |= {"prefill_tp_size": ranks} if settings.fleet.disaggregation_mode == "prefill" else {}
        sharding = Sharding(None, attention=Split(0, ranks), mlp=Split(0, ranks))
        with suppress(LaunchError):
            sharding.check(config)
            changed, layout = settings.replace(**wanted), cache_layout(config, ranks, source.page_width)
            footprint = _footprint(changed, loader, source, _weight_bytes(loader, source, sharding), layout)
            limits = fit_limits(changed, config.max_positions, source.most_steps, footprint, memory, 1)
            changes = alone | {name: value for name, value in wanted.items() if value != settings.flat()[name]}
            flags = " ".join(f"{flag_of(name)} {value}" for name, value in changes.items())
            gpus = f"{ranks} such GPUs" if ranks > 1 else "one GPU"
            yield f"{flags}, with {gpus} for each worker and a context of {limits.context_length} tokens"
