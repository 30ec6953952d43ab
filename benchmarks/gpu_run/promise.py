"""The promise under every way of scheduling, and as an engine's weights and memory change under its graphs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from benchmarks.gpu_run.baseline import DRAFTS, Baseline, assert_equal
from benchmarks.gpu_run.heads import eagle3_head
from benchmarks.gpu_run.models import KINDS, TOY, engine_of, model
from benchmarks.gpu_run.stage import Stage
from tests.adapters import opened, plain_adapter, with_adapters
from tests.engines import generate, mixed_jobs


def run(stage: Stage) -> None:
    for kind in KINDS:
        with stage.check(f"{kind}: every set-up was tried"):
            check_schedules(baseline := Baseline(stage, kind))
            with stage.check(f"{kind}: LoRA adapters"):
                _check_adapters(baseline)
            with stage.check(f"{kind}: weights replaced under the graphs"):
                _replace_weights(baseline)
            check_release(baseline, DRAFTS | eagle3_head(baseline.folder) if kind == "dense" else {})
    with stage.check("float16: a reply is the same alone and in a batch"):
        _check_float16(stage)


def check_schedules(baseline: Baseline, most: int | None = None) -> None:
    for set_up in islice(_schedules(baseline), most):
        baseline.check(*set_up)


def check_release(baseline: Baseline, drafter: dict[str, Any]) -> None:
    """A drafter that came back wrong would change no reply, so its right guesses are compared."""
    stage, name = baseline.stage, f"{baseline.kind}: memory released and resumed under the graphs"
    with stage.check(name), baseline.engine(enable_memory_saver=True, **drafter) as engine:
        (before,) = generate(engine, baseline.jobs[-1:])
        held = engine.weights.loader.weight_bytes() + engine.executor.space.kv.pages.nbytes
        free = 0 if stage.rehearses else torch.cuda.mem_get_info()[0]
        engine.release_memory("weights", lambda: None)
        engine.release_memory("kv_cache", lambda: None)
        assert stage.rehearses or torch.cuda.mem_get_info()[0] - free >= 0.9 * held, "too little was freed"
        engine.resume_memory(lambda: None)
        after = baseline.repeat(engine)[-1]
        assert after.stats.accepted_tokens == before.stats.accepted_tokens >= bool(drafter)


def _schedules(baseline: Baseline) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    toy = baseline.stage.rehearses
    yield "one request at a time, from the cache", {"max_running_requests": 1}, "cached_tokens"
    small = {"chunked_prefill_size": 7 if toy else 100, "page_size": 3 if toy else 48}
    yield "small chunks, other pages and no cache", small | {"disable_radix_cache": True}, None
    yield "no graphs and no overlap", {"disable_graph": True, "disable_overlap_schedule": True}, None
    tight = 6 + max(len(prompt) + (params.max_new_tokens or 0) for prompt, params in baseline.jobs)
    yield "retraction", {"max_total_tokens": tight, "page_size": 1 if toy else 4}, "rebootstraps"


def _check_adapters(baseline: Baseline) -> None:
    """Two adapters and the base model share batches, and then the adapters take turns in one slot."""
    count, most = (3, 8) if baseline.stage.rehearses else (24, 24)
    folder, jobs, results = baseline.folder, baseline.jobs[:count], []
    adapters = [plain_adapter(folder, folder.with_suffix(f".lora-{rank}"), rank, rank, [""]) for rank in (4, most)]
    alone = {"max_running_requests": 1, "max_loras_per_batch": 1, "max_lora_rank": most}
    for settings in ({"max_loras_per_batch": 2, "max_lora_rank": 2 * most}, alone):
        with baseline.engine(None, enable_lora=True, **settings) as engine:
            results.append(generate(engine, with_adapters(jobs, ["", *(opened(engine, each) for each in adapters)])))
    assert_equal(*results)
    assert_equal(results[0][::3], baseline.replies[:count:3])
    assert baseline.replies[1] != results[0][1], "the adapter changed nothing"


def _check_float16(stage: Stage) -> None:
    jobs = mixed_jobs(2, longest=16, new_tokens=2) if stage.rehearses else mixed_jobs(33, longest=400)
    with engine_of(model(stage, TOY), dtype="float16", max_total_tokens=1 << 14, disable_radix_cache=True) as engine:
        assert engine.executor.space.kv.pages.dtype == torch.float16
        assert_equal(replies := generate(engine, jobs), [generate(engine, [job])[0] for job in jobs])
    assert len({token.logprob for reply in replies for token in reply.tokens}) > len(jobs)


def _replace_weights(baseline: Baseline) -> None:
    with baseline.engine(baseline.model(seed=1)) as engine:
        assert generate(engine, baseline.jobs[:1]) != baseline.replies[:1]
        weights = baseline.folder / "pytorch_model.bin"
        engine.replace_weights(weights, engine.weights.examine(weights, lambda numbers: None), lambda: None)
        baseline.repeat(engine)
