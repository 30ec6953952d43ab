"""The bounds inside a rank, which no client can see. They are tried on the real classes, at their real sizes."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch

from baton.train.job import _CONTEXT_LENGTH
from baton.train.prompts import GivenPrompts
from disagg.tiers.lane import Lane
from disagg.tiers.memory_store import MemoryStore
from disagg.tiers.saver import Saver
from engine.budget import _with_adapters
from engine.limits import Limits
from engine.lora.adapters import Adapters
from engine.lora.file import AdapterError
from engine.schedule.expert_cache import ExpertCache
from engine.schedule.sequence import ExpertRows
from engine.schedule.tier_requests import PageKey
from engine.settings import Settings
from tests.disagg.tiers.test_queues import PAGE_BYTES, Site, Thread
from tests.limits.case import WORKS, Case, around, reaching


def remembered_experts(_, limit):
    """Pages of one row, of which each counts for 4 KiB with what Python spends on it."""
    cache, names = ExpertCache(1), [b"%d" % at for at in range(limit // 4096 + 9)]
    for name in names:
        (rows := ExpertRows(1)).add_computed(0, (name.ljust(4096 - 256),))
        cache.seal(rows, 0, name)
    return 4096 * len(cache.shareable(SimpleNamespace(first_routed=0), names[::-1]))


def slow_tier(_, rate):
    lane = Lane(thread := Thread(), list, 0, Counter(), "store", "read")
    lane.advance(0)
    thread.run()
    lane.submit(list, 1 << 30, 0)
    lane.advance((1 << 30) / rate)
    return WORKS if lane.is_up else "it has failed"


def unsaved_pages(_, count):
    saver = Saver(None, [], (1, 0), counters := Counter(), "store")
    saver.save(PageKey(b"%d" % at, False) for at in range(count))
    return f"{counters['kv_store_dropped_pages']} is dropped" if counters else WORKS


def bytes_being_written(*_):
    site = Site(MemoryStore(1 << 20))
    site.writer.is_frozen = True
    site.serve()
    return len(site.writer.jobs) * PAGE_BYTES


def bytes_being_read(*_):
    Site(store := MemoryStore(1 << 20)).serve()
    (site := Site(store)).add()
    site.turn(1)
    site.reader.is_frozen = True
    site.turn()
    return len(site.reader.jobs) * PAGE_BYTES


def training_prompt(_, limit):
    prompts = GivenPrompts(SimpleNamespace(eos_ids=()), _CONTEXT_LENGTH, [[id] * (limit + 1) for id in (1, 2)])
    return len(next(prompts.tasks(0)).prompt)


def adapter_slot(_, size):
    """With memory to spare. Only the sizes are real, and nothing is allocated."""
    plenty, loader = 1 << 50, Mock(device=SimpleNamespace(dtype=torch.bfloat16))
    footprint = SimpleNamespace(on_gpu=False, per_adapter=plenty)
    limits, _ = _with_adapters(Limits(64, 8, 16, 1, 16), Settings(), footprint, plenty, plenty)
    try:
        with patch("engine.lora.adapters.slot_numbers", return_value=size // 2):
            Adapters(loader, limits, Path())._check_factors({}, Mock())
    except AdapterError as error:
        return str(error)
    return WORKS


def _bound(limit, shape, measure, mebibytes=64):
    return Case(limit, shape, "own", reaching(measure), "stops at #", mebibytes)


CASES = [
    Case("An adapter's slot on one rank", "sizes", "own", around(adapter_slot, 2), "limit is #; merge it"),
    _bound("Bytes of routed experts that a rank remembers for cached pages", "small pages", remembered_experts, 288),
    _bound("Bytes that a rank has asked a tier for and not yet put in its pool", "frozen", bytes_being_read),
    _bound("Bytes that a rank has copied from its pool and not yet written to a tier", "frozen", bytes_being_written),
    _bound("a prompt of over # tokens loses its middle", "training", training_prompt),
    Case(
        "Bytes a second below which a tier of KV pages counts as failed", "read", "own", around(slow_tier, -1), "fail"
    ),
    Case(
        "Pages in a rank's pool that wait to be copied to a tier", "names", "own", around(unsaved_pages), "^1 is drop"
    ),
]
