"""Pages leave the cuda device for a tier, and come back with the same bits."""

import pytest

from engine.request import SamplingParams
from tests.checkpoints import tiny_model
from tests.disagg.tiers.support import tiered
from tests.engine.device.cuda.target import DTYPES


@pytest.mark.slow
def test_pages_come_back_from_host_memory_and_from_a_store(tmp_path):
    model = tiny_model(tmp_path / "model", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    cuda, job = {"device": "cuda", "dtype": DTYPES[0], "page_size": 4}, [(list(range(9)), SamplingParams(1))]
    with tiered(model, tmp_path.as_uri(), kv_host_cache_size=0.01, **cuda) as rank:
        computed = rank.generate(job)
        for tier in ("host", "store"):
            rank.empty_pool()
            assert rank.generate(job) == computed and rank.counters[f"kv_{tier}_restored_tokens"] == 8
            rank.engine.scheduler.cache.forget()
