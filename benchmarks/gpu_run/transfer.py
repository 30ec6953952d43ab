"""KV pages between two processes on one GPU, through ZMQ and NIXL: their rates, and that their bits are the same."""

from statistics import median

from benchmarks.gpu_run.models import model
from benchmarks.gpu_run.stage import Stage
from benchmarks.transfer import NIXL, back_ends, measure
from engine.limits import GPU_DEFAULTS
from engine.settings import Settings

_KINDS = {"dense": 4, "window": None, "DeltaNet": None}  # one for each kind of pool, with its layers


def run(stage: Stage) -> None:
    if NIXL not in back_ends():
        stage.add(
            "not run", {"back end": NIXL, "why": "this machine lacks the nixl package, which no kit has room for"}
        )
    page_size, load = (4, (1, 2, 1)) if stage.rehearses else (16, (16, 256, 5))
    for kind, layers in _KINDS.items():
        with stage.check(f"{kind}: the pages that arrive are those that the worker would have computed"):
            folder = model(stage, kind, None if stage.rehearses else layers)
            settings = Settings.of(model_path=str(folder), device="cuda", page_size=page_size, **GPU_DEFAULTS)
            results = measure(settings, *load)
            for name, each in results.items():
                figures = {"MB": each.size / 1e6, "GB/s": median(each.rates), "pool to pool": each.direct}
                stage.add("rates", {"model": kind, "back end": name, **figures, "same bits": each.is_exact})
            assert all(each.is_exact for each in results.values()), results
            assert NIXL not in results or results[NIXL].direct == 1, "NIXL fell back to ZMQ; the log says why"
