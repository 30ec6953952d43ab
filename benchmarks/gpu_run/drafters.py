"""No drafter changes a reply, and each is right at times."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.gpu_run.baseline import DRAFTS, Baseline, assert_equal
from benchmarks.gpu_run.heads import Config, dflash_head, eagle3_head, eagle_head, multi_layer_head, nextn_head
from benchmarks.gpu_run.models import model
from benchmarks.gpu_run.stage import Stage
from tests.engines import generate

_HEADS: dict[str, Callable[[Path], Config]] = {
    "EAGLE": eagle_head,
    "EAGLE3": eagle3_head,
    "multi-layer EAGLE": multi_layer_head,
    "DFLASH": dflash_head,
    "NEXTN": nextn_head,
}
_DRAFTERS = {
    "dense": ("NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "multi-layer EAGLE", "DFLASH"),
    "MoE": ("NGRAM", "STANDALONE", "EAGLE3", "DFLASH"),
}


def run(stage: Stage) -> None:
    for kind, names in _DRAFTERS.items():
        with stage.check(f"{kind}: every drafter was tried"):
            baseline = Baseline(stage, kind)
            for name in names:
                check_drafter(baseline, name)
            if kind == "dense":
                with stage.check(f"{kind}: a graph for each draft pass"):
                    _check_graph_per_step(baseline)


def check_drafter(baseline: Baseline, name: str) -> None:
    settings = _HEADS[name](baseline.folder) if name in _HEADS else {"speculative_algorithm": name}
    if name == "STANDALONE":
        settings["speculative_draft_model_path"] = str(model(baseline.stage, baseline.kind, 1, 2))
    baseline.check(name, DRAFTS | settings, "spec_accepted_tokens")


def _check_graph_per_step(baseline: Baseline) -> None:
    """Wrong drafts would change no reply, so the right ones are counted too."""
    drafter, accepted = DRAFTS | multi_layer_head(baseline.folder), []
    for graph in ("single", "per-step"):
        with baseline.engine(None, speculative_draft_graph=graph, **drafter) as engine:
            assert_equal(replies := generate(engine, baseline.jobs[-1:]), baseline.replies[-1:])
            graphs = engine.executor.draft_runner._graphs[engine.limits.drafts]
            assert (len(graphs) > 1) == (graph == "per-step")
            accepted.append(replies[0].stats.accepted_tokens)
    assert accepted[0] == accepted[1] > 0, accepted
