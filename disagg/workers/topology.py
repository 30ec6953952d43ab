"""The workers that one set of settings asks for, as `baton serve` starts them and the simulator models them."""

from itertools import accumulate

from engine.settings import ParallelSettings, Settings

ENGINE_MODULES = ("engine.assemble", "engine.grammar.compiler", "engine.grammar.process")  # to import before a fork


def role_name(worker: Settings) -> str:
    return "colocated" if worker.fleet.disaggregation_mode == "null" else worker.fleet.disaggregation_mode


def serving_worker(settings: Settings) -> Settings:
    """A decode worker, or a colocated one if the fleet has no prefill workers."""
    return settings.replace(disaggregation_mode="decode" if settings.fleet.prefill_workers else "null")


def prefill_worker(settings: Settings) -> Settings:
    return settings.replace(disaggregation_mode="prefill", dp_size=1, tp_size=settings.fleet.prefill_tp_size)


def workers_on_one_host(settings: Settings) -> list[Settings]:
    """Prefill workers first. Each has its own GPUs and KV ports, and knows how many share its weights."""
    workers = [prefill_worker(settings)] * settings.fleet.prefill_workers + [
        serving_worker(settings)
    ] * settings.fleet.decode_workers
    parallel, sharers = [each.parallel for each in workers], settings.parallel.weight_sharers
    gpu, port = settings.compute.base_gpu_id, settings.fleet.kv_port
    return [
        each.replace(
            base_gpu_id=gpu + earlier,
            kv_port=port and port + earlier,
            weight_sharers=sharers or _groups_like(each.parallel, parallel),
        )
        for each, earlier in zip(workers, accumulate((each.ranks for each in parallel), initial=0), strict=False)
    ]


def _groups_like(worker: ParallelSettings, workers: list[ParallelSettings]) -> int:
    """How many divide the model in the same way, and so hold the same matrices."""
    split = worker.group_size, worker.pools_tokens
    return sum(each.ranks // each.group_size for each in workers if (each.group_size, each.pools_tokens) == split)
