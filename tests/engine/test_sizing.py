"""The KV pool gets the memory that shared weights leave free."""

import secrets

import pytest

from engine import sizing
from engine.limits import GIB
from engine.machine.shared_files import SharedFiles
from engine.weights.checkpoint import Checkpoint
from tests.checkpoints import tiny_model
from tests.engines import running

MEMORY = 16 << 20
SIZED = {"max_total_tokens": None, "mem_fraction_static": 1.0, "page_size": 1, "chunked_prefill_size": 8}
PAGE_BYTES = 2 * 2 * 32 * 2  # two layers' keys and values


def pool_bytes(model, **settings):
    with running(model, **SIZED, **settings) as engine:
        return engine.limits.pages * PAGE_BYTES


def test_each_sharer_answers_for_its_part_of_the_weights(tiny, monkeypatch):
    host, weights = {"host_memory": MEMORY / GIB, "workers_per_host": 4}, 2 * Checkpoint(tiny).numbers
    private = pool_bytes(tiny, disable_weight_sharing=True, **host)
    assert pool_bytes(tiny, **host) - private == pytest.approx(weights * 3 / 4, abs=PAGE_BYTES)
    assert pool_bytes(tiny, weight_sharers=2, **host) - private == pytest.approx(weights / 2, abs=PAGE_BYTES)
    monkeypatch.setattr(SharedFiles, "room", lambda self: weights // 2)
    monkeypatch.setattr(SharedFiles, "has", lambda self, name: False)
    assert pool_bytes(tiny, **host) == private


def test_weights_that_another_worker_has_loaded_are_not_counted_again(tmp_path, monkeypatch):
    model, other = (tiny_model(tmp_path / name, seed=secrets.randbits(62)) for name in "ab")
    monkeypatch.setattr(sizing, "available_memory", lambda shared: MEMORY + shared)
    alone = pool_bytes(model)
    with running(model):
        assert pool_bytes(model) - alone == pytest.approx(2 * Checkpoint(model).numbers, abs=PAGE_BYTES)
        assert pool_bytes(other) == alone
