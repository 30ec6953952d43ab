"""The promise, in every set-up that one engine can have: replies are `==` to those of a plain run.

The models have their full width and vocabulary, and few layers, so that each set-up loads in seconds.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from benchmarks.gpu_run.models import KINDS, dflash_head, eagle3_head, engine_of, model
from benchmarks.gpu_run.stage import Stage
from engine.families.config import load_config
from engine.parts.routing_layout import RoutingLayout
from engine.request import Grammar, SamplingParams
from tests.adapters import opened, plain_adapter, with_adapters
from tests.engines import Reply, generate, mixed_jobs

Jobs = list[tuple[list[int], SamplingParams]]


def run(stage: Stage) -> None:
    for kind in KINDS:
        with stage.check(f"{kind}: every set-up was tried"):
            expected = check_set_ups(stage, kind)
            with stage.check(f"{kind}: LoRA adapters"):
                check_adapters(stage, kind, expected)
            with stage.check(f"{kind}: weights replaced under the graphs"):
                _replace_weights(stage, kind, expected)
            with stage.check(f"{kind}: memory released and resumed under the graphs"):
                _release_memory(stage, kind, expected)


def check_set_ups(stage: Stage, kind: str, most: int | None = None) -> list[Reply]:
    """Gives the plain run's replies. `most` takes only the first set-ups."""
    folder, pool = _model(stage, kind), _pool(stage)
    jobs = _jobs(stage, folder)
    expected, counters = _replies(folder, jobs, pool)
    assert {reply.finish and reply.finish.reason for reply in expected} <= {"length", "stop"} and counters[
        "guard_syncs"
    ]
    assert len({token.logprob for reply in expected for token in reply.tokens}) > len(jobs)
    for name, settings, evidence in islice(_set_ups(stage, kind, folder, jobs), most):
        with stage.check(f"{kind}: {name}"):
            replies, counters = _replies(folder, jobs, pool | settings)
            _assert_equal(replies, expected)
            assert not evidence or counters[evidence] > 0, f"the run had no {evidence}"
    return expected


def _model(stage: Stage, kind: str, seed: int = 0) -> Path:
    return model(stage, kind, 1 if stage.rehearses else 3, seed)


def _pool(stage: Stage) -> dict[str, Any]:
    return {"max_total_tokens": 512 if stage.rehearses else 1 << 17, "page_size": 4 if stage.rehearses else 16}


def check_adapters(stage: Stage, kind: str, base: list[Reply]) -> None:
    """Two adapters and the base model share batches, and then the adapters take turns in one slot."""
    count, most = (3, 8) if stage.rehearses else (24, 24)
    jobs, results = _jobs(stage, folder := _model(stage, kind))[:count], []
    adapters = [plain_adapter(folder, stage.work / f"{kind}-lora-{rank}", rank, rank, [""]) for rank in (4, most)]
    alone = {"max_running_requests": 1, "max_loras_per_batch": 1, "max_lora_rank": most}
    for settings in ({"max_loras_per_batch": 2, "max_lora_rank": 2 * most}, alone):
        with engine_of(folder, enable_lora=True, **_pool(stage) | settings) as engine:
            results.append(generate(engine, with_adapters(jobs, ["", *(opened(engine, each) for each in adapters)])))
    _assert_equal(*results)
    _assert_equal(results[0][::3], base[:count:3])
    assert base[1] != results[0][1], "the adapter changed nothing"


def _replace_weights(stage: Stage, kind: str, expected: list[Reply]) -> None:
    jobs = _jobs(stage, folder := _model(stage, kind))
    with engine_of(_model(stage, kind, seed=1), **_pool(stage)) as engine:
        assert generate(engine, jobs[:1]) != expected[:1]
        weights = folder / "pytorch_model.bin"
        engine.replace_weights(weights, engine.weights.examine(weights, lambda numbers: None), lambda: None)
        _assert_equal(generate(engine, jobs), expected)


def _release_memory(stage: Stage, kind: str, expected: list[Reply]) -> None:
    jobs = _jobs(stage, folder := _model(stage, kind))
    with engine_of(folder, enable_memory_saver=True, **_pool(stage)) as engine:
        generate(engine, jobs[:1])
        held = engine.weights.loader.weight_bytes() + engine.executor.space.kv.pages.nbytes
        free = 0 if stage.rehearses else torch.cuda.mem_get_info()[0]
        engine.release_memory("weights", lambda: None)
        engine.release_memory("kv_cache", lambda: None)
        assert stage.rehearses or torch.cuda.mem_get_info()[0] - free >= 0.9 * held, "too little was freed"
        engine.resume_memory(lambda: None)
        _assert_equal(generate(engine, jobs), expected)


def _jobs(stage: Stage, folder: Path) -> Jobs:
    """The last two are long and repetitive enough for any drafter to be right at times."""
    count, longest, new_tokens = (2, 16, 3) if stage.rehearses else (80, 3000, 40)
    jobs = mixed_jobs(count, longest=longest, new_tokens=new_tokens)
    if RoutingLayout.of(load_config(folder)):
        jobs[1::4] = [(prompt, replace(params, experts_from=0)) for prompt, params in jobs[1::4]]
    digits = SamplingParams(3, seed=1, stop_token_ids=(0,), grammar=Grammar("regex", "[0-9]{40}", (0,)))
    biased = SamplingParams(4 * new_tokens, seed=99, logit_bias={5: 50, 6: 50})
    # Short prompts with long replies are admitted together, and then outgrow a small pool.
    growing = [([seed], SamplingParams(longest // 5, seed=seed)) for seed in range(0 if stage.rehearses else 12)]
    return [*jobs, *growing, (jobs[1][0], digits), ([5, 6, 6, 5], biased), ([6, 6, 5, 5, 6], biased)]


def _set_ups(stage: Stage, kind: str, folder: Path, jobs: Jobs) -> Iterator[tuple[str, dict[str, Any], str | None]]:
    """Each has a name, its settings, and a counter that shows its mechanism at work."""
    yield "one request at a time, from the cache", {"max_running_requests": 1}, "cached_tokens"
    small = {"chunked_prefill_size": 7 if stage.rehearses else 100, "page_size": 3 if stage.rehearses else 48}
    yield "small chunks, other pages and no cache", small | {"disable_radix_cache": True}, None
    yield "no graphs and no overlap", {"disable_graph": True, "disable_overlap_schedule": True}, None
    tight = 6 + max(len(prompt) + (params.max_new_tokens or 0) for prompt, params in jobs)
    yield "retraction", {"max_total_tokens": tight, "page_size": 1 if stage.rehearses else 4}, "rebootstraps"
    speculation = {"speculative_num_steps": 2}
    yield "NGRAM", speculation | {"speculative_algorithm": "NGRAM"}, "spec_accepted_tokens"
    standalone = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(model(stage, kind, 1, 2))}
    for drafter in (standalone, eagle3_head(folder), dflash_head(folder)):
        yield drafter["speculative_algorithm"], speculation | drafter, "spec_accepted_tokens"


def _replies(folder: Path, jobs: Jobs, settings: dict[str, Any]) -> tuple[list[Reply], Counter[str]]:
    with engine_of(folder, **settings) as engine:
        return generate(engine, jobs), engine.scheduler.counters + engine.loop.counters


def _assert_equal(replies: list[Reply], expected: list[Reply]) -> None:
    wrong = [index for index, (ours, theirs) in enumerate(zip(replies, expected, strict=True)) if ours != theirs]
    if wrong:
        ours, theirs = (
            [*each.scores, *each.tokens, each.finish, each.experts] for each in (replies[wrong[0]], expected[wrong[0]])
        )
        at, pair = next((at, pair) for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
        raise AssertionError(f"replies {wrong} differ. The first does at its entry {at}:\n{pair[0]!r}\n{pair[1]!r}")
