"""Fleets of a toy model, with NIXL, a drafter's update or ranks, must give the bits of one plain engine."""

from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu_run.baseline import DRAFTS, Jobs
from benchmarks.gpu_run.models import TOY, engine_of, model
from benchmarks.gpu_run.server import PatientFleet
from benchmarks.gpu_run.stage import Stage
from engine.request import SamplingParams
from tests.adapters import opened, plain_adapter, with_adapters
from tests.disagg.weights.support import load, ok
from tests.engines import Reply, generate
from tests.served import ALL_REMOTE, as_flags, assert_same_bits, body, served

_POOL = {"page_size": 4, "max_total_tokens": 4096}
_ADAPTER = "adapter"


def run(stage: Stage) -> None:
    with stage.check("prefill and decode workers were tried"):
        _check_workers(stage, _jobs(stage, 4))
    if stage.rehearses or torch.cuda.device_count() >= 2:
        with stage.check("two ranks, with an adapter, an update, and a release and resume"):
            _check_ranks(stage, _jobs(stage, 2))
    else:
        stage.add("not run", {"check": "ranks", "why": "it needs two GPUs"})


def _jobs(stage: Stage, rehearsed_tokens: int) -> Jobs:
    count, length, new_tokens = (1, 5, rehearsed_tokens) if stage.rehearses else (8, 200, 40)
    return [(list(range(first, first + length)), SamplingParams(new_tokens, temperature=0)) for first in range(count)]


def _check_workers(stage: Stage, jobs: Jobs) -> None:
    """The drafter is another model at first, and then the target itself, whose every draft is right."""
    folder, backend = model(stage, TOY), "nixl" if find_spec("nixl") else "zmq"
    with engine_of(folder, **_POOL) as engine:
        expected = generate(engine, jobs)
    settings = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model(stage, TOY, seed=1)}
    settings |= DRAFTS | _POOL | {"device": "cuda", "prefill_workers": 1, "disaggregation_transfer_backend": backend}
    with PatientFleet(folder, *ALL_REMOTE, *as_flags(settings)) as fleet:

        def accepted() -> int:
            assert_same_bits(infos := served(fleet, jobs), expected)
            return sum(info["spec_accept_token_num"] for info in infos)

        before = accepted()
        if backend == "nixl":
            with stage.check("NIXL moved the pages"):
                fleet.wait_until(lambda: fleet.metric("baton_kv_direct_bytes_total"))
                assert fleet.metric("baton_kv_failed_reads_total") == 0
        else:
            stage.add("not run", {"check": "NIXL", "why": "this machine lacks the nixl package"})
        with stage.check("a drafter is updated under the graphs"):
            ok(fleet, "/update_weights_from_disk", {"model_path": str(folder), "selector": "draft"})
            assert accepted() > before


def _check_ranks(stage: Stage, jobs: Jobs) -> None:
    old, new = model(stage, TOY), model(stage, TOY, seed=1)
    adapter, settings = plain_adapter(old, old.with_suffix(".lora")), _POOL | {"enable_lora": True}

    def plain_and_adapted(folder: Path) -> list[Reply]:
        with engine_of(folder, **settings) as engine:
            return generate(engine, jobs + with_adapters(jobs, [opened(engine, adapter)]))

    launched, updated = plain_and_adapted(old), plain_and_adapted(new)
    assert updated != launched and launched[: len(jobs)] != launched[len(jobs) :]
    ranks = {"device": "cuda", "tp_size": 2, "prefill_workers": 0, "enable_memory_saver": True}
    with PatientFleet(old, *as_flags(settings | ranks)) as fleet:

        def repeat(expected: list[Reply]) -> None:
            adapted = [fleet.generate(**body(*job), lora_path=_ADAPTER)["meta_info"] for job in jobs]
            assert_same_bits(served(fleet, jobs) + adapted, expected)

        assert sorted(each["rank"] for each in fleet.workers()) == [0, 1]
        ok(fleet, "/load_lora_adapter", {"lora_name": _ADAPTER, "lora_path": str(adapter)})
        repeat(launched)
        load(fleet, new, "1")
        repeat(updated)
        ok(fleet, "/release_memory_occupation")
        assert fleet.get("/is_sleeping").json()["is_sleeping"]
        ok(fleet, "/resume_memory_occupation")
        repeat(updated)
