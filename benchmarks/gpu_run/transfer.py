"""KV pages leave the GPU, for another process through ZMQ and NIXL or for the tiers, and keep their bits."""

from pathlib import Path
from statistics import median

import torch

from benchmarks.gpu_run.baseline import assert_equal
from benchmarks.gpu_run.models import model
from benchmarks.gpu_run.stage import Stage
from benchmarks.transfer import NIXL, back_ends, measure
from engine.limits import GPU_DEFAULTS
from engine.request import SamplingParams
from engine.settings import Settings
from tests.disagg.tiers.support import tiered

_KINDS = {"dense": 4, "window": None, "DeltaNet": None}  # one for each kind of pool, with its layers


def run(stage: Stage) -> None:
    if NIXL not in back_ends():
        stage.add(
            "not run", {"back end": NIXL, "why": "this machine lacks the nixl package, which no kit has room for"}
        )
    page_size, load = (4, (1, 2, 1)) if stage.rehearses else (16, (16, 256, 5))
    for kind, layers in _KINDS.items():
        folder = model(stage, kind, None if stage.rehearses else layers)
        with stage.check(f"{kind}: pages come back from host memory and from a store"):
            _check_tiers(stage, folder, page_size)
        with stage.check(f"{kind}: the pages that arrive are those that the worker would have computed"):
            settings = Settings.of(model_path=str(folder), device="cuda", page_size=page_size, **GPU_DEFAULTS)
            results = measure(settings, *load)
            for name, each in results.items():
                figures = {"MB": each.size / 1e6, "GB/s": median(each.rates), "pool to pool": each.direct}
                stage.add("rates", {"model": kind, "back end": name, **figures, "same bits": each.is_exact})
            assert all(each.is_exact for each in results.values()), results
            assert NIXL not in results or results[NIXL].direct == 1, "NIXL fell back to ZMQ; the log says why"


def _check_tiers(stage: Stage, folder: Path, page_size: int) -> None:
    prompts, pages = (1, 2) if stage.rehearses else (4, 64)
    tokens = [index * index % 251 for index in range(pages * page_size)]
    jobs = [([first, *tokens], SamplingParams(1, top_logprobs=3)) for first in range(prompts)]
    pool = {"page_size": page_size, "max_total_tokens": 16 * prompts * len(tokens)}
    with tiered(folder, folder.with_suffix(".store").as_uri(), 4, device="cuda", **GPU_DEFAULTS, **pool) as rank:
        computed = rank.generate(jobs)
        for tier in ("host", "store"):
            rank.empty_pool()
            if not stage.rehearses:  # that spoils the pages on torch's own stream, which the engine's do not wait for
                torch.cuda.synchronize()
            assert_equal(rank.generate(jobs), computed)
            assert rank.counters[f"kv_{tier}_restored_tokens"] == prompts * len(tokens)
            rank.engine.scheduler.cache.forget()
