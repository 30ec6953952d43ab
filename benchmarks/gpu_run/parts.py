"""The promise and the speed of windows, recurrences and latent attention, at published models' widths."""

from benchmarks.gpu_run.baseline import Baseline
from benchmarks.gpu_run.drafters import check_drafter
from benchmarks.gpu_run.models import PART_KINDS
from benchmarks.gpu_run.promise import check_schedules
from benchmarks.gpu_run.speed import measure
from benchmarks.gpu_run.stage import Stage


def run(stage: Stage) -> None:
    for kind in PART_KINDS:
        with stage.check(f"{kind}: speed"):
            measure(stage, kind)
        with stage.check(f"{kind}: every set-up was tried"):
            check_schedules(baseline := Baseline(stage, kind), 1 if stage.rehearses else None)
            check_drafter(baseline, "NEXTN" if kind in ("DeltaNet", "latent") else "NGRAM")
