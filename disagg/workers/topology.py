"""The workers that one set of settings asks for, as `baton serve` starts them and the simulator models them."""

from dataclasses import replace
from itertools import accumulate

from engine.settings import Settings


def serving_worker(fleet: Settings) -> Settings:
    """A decode worker, or a colocated one if the fleet has no prefill workers."""
    return replace(fleet, disaggregation_mode="decode" if fleet.prefill_workers else "null")


def prefill_worker(fleet: Settings) -> Settings:
    return replace(fleet, disaggregation_mode="prefill", dp_size=1, tp_size=fleet.prefill_tp_size)


def workers_on_one_host(fleet: Settings) -> list[Settings]:
    """Prefill workers first. Each has its own GPUs, and knows how many share its weights."""
    workers = [prefill_worker(fleet)] * fleet.prefill_workers + [serving_worker(fleet)] * fleet.decode_workers
    first_gpus = accumulate((each.ranks for each in workers), initial=fleet.base_gpu_id)
    return [
        replace(each, base_gpu_id=gpu, weight_sharers=fleet.weight_sharers or _groups_like(each, workers))
        for each, gpu in zip(workers, first_gpus, strict=False)
    ]


def _groups_like(worker: Settings, workers: list[Settings]) -> int:
    """How many divide the model in the same way, and so hold the same matrices."""
    alike = [
        each for each in workers if (each.group_size, each.pools_tokens) == (worker.group_size, worker.pools_tokens)
    ]
    return sum(each.ranks // each.group_size for each in alike)
