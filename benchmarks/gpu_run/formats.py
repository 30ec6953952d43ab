"""The promise and the speed of quantized checkpoints, at published models' widths."""

from benchmarks.gpu_run.baseline import Baseline
from benchmarks.gpu_run.promise import check_release, check_schedules
from benchmarks.gpu_run.speed import measure
from benchmarks.gpu_run.stage import Stage


def run(stage: Stage) -> None:
    for kind in ("GPTQ dense", "FP8 MoE"):
        with stage.check(f"{kind}: speed"):
            measure(stage, kind)
        with stage.check(f"{kind}: every set-up was tried"):
            check_schedules(baseline := Baseline(stage, kind), 1 if stage.rehearses else 2)
            check_release(baseline, {})
