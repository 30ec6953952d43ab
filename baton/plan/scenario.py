"""A fleet on some hardware under a load, and the simulator's layout for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton.bench.load.description import Load
from baton.bench.load.request import Request
from baton.bench.load.results import Targets
from baton.plan.cost import CostModel, Network, RankCosts, costed_settings
from baton.sim.layout import Layout, Link, Workers
from disagg.routing.membership import MOST_WORKERS
from disagg.workers.topology import prefill_worker, serving_worker
from engine.budget import Footprint, fit_limits, host_memory, output_bytes, weight_sharers
from engine.errors import LaunchError
from engine.limits import Limits
from engine.settings import Settings

DRAFTER_SETTINGS = ("speculative_algorithm", "speculative_draft_model_path", "enable_multi_layer_eagle")


@dataclass(frozen=True)
class Scenario:
    settings: Settings
    costs_of: Callable[[Settings], CostModel]  # a worker with these settings
    load: Load
    requests: Sequence[Request]
    targets: Targets = Targets()
    network_gbit_s: float | None = None  # None: the workers share a host
    draft_acceptance: float = 0.0
    routers: int = 1

    @property
    def costs(self) -> CostModel:
        return self.costs_of(self.settings)

    def layout(self) -> Layout:
        """Raises LaunchError if `baton serve` would, for lack of memory."""
        settings, fleet, costs = self.settings, self.settings.fleet, self.costs
        if (ranks := fleet.prefill_workers + fleet.decode_workers * settings.parallel.dp_size) > MOST_WORKERS:
            raise LaunchError(f"--decode-workers and the others make {ranks} ranks, but a router takes {MOST_WORKERS}")
        workers = [self._workers(serving_worker(settings), fleet.decode_workers)]
        if fleet.prefill_workers:
            workers.insert(0, self._workers(prefill_worker(settings), fleet.prefill_workers))
        target, *drafter = _networks(costs, settings)
        heads_split = 1 if settings.parallel.pools_tokens else settings.parallel.tp_size
        token_bytes = (target.kv_bytes_per_token - target.rolling.bytes_per_token) * heads_split
        token_bytes += sum(each.kv_bytes_per_token for each in drafter)
        return Layout(
            workers=tuple(workers),
            settings=settings,
            page_bytes=max(1, token_bytes * settings.cache.page_size),
            rolling_page_bytes=target.rolling.page_bytes(settings.cache.page_size) * heads_split,
            router=costs.router,
            acceptance=self.draft_acceptance,
            vocab_size=costs.vocab_size,
            seed=self.load.seed,
            routers=self.routers,
        )

    def _workers(self, settings: Settings, count: int) -> Workers:
        costs = self.costs_of(settings)
        _check_match(costs, settings)
        bandwidth = costs.transfer.local_bytes_per_second
        if self.network_gbit_s:
            bandwidth = min(costs.transfer.encrypted_bytes_per_second, self.network_gbit_s * 1e9 / 8)
        return Workers(
            role=settings.fleet.disaggregation_mode,
            count=count,
            limits=_limits(costs, settings),
            costs=RankCosts(costs),
            dp_size=settings.parallel.dp_size,
            dp_attention=settings.parallel.pools_tokens,
            link=Link(costs.transfer.latency, bandwidth),
            shares_core=costs.host.shares_core,
        )


def _check_match(costs: CostModel, settings: Settings) -> None:
    """A drafter that was measured may be left unused. Nothing else may differ."""
    for name, wanted in costed_settings(settings).items():
        is_unused = name in DRAFTER_SETTINGS and not settings.speculation.speculative_algorithm
        if (made_with := costs.settings.get(name, wanted)) != wanted and wanted != "auto" and not is_unused:
            is_prefill = name == "tp_size" and settings.fleet.disaggregation_mode == "prefill"
            raise LaunchError(
                f"--{'prefill-' * is_prefill}{name.replace('_', '-')} is {wanted}, but the cost model was made with"
                f" {made_with}; make another with `baton profile`"
            )


def _networks(costs: CostModel, settings: Settings) -> list[Network]:
    is_drafting = settings.speculation.speculative_algorithm
    return [costs.target, costs.drafter] if is_drafting and costs.drafter else [costs.target]


def _limits(costs: CostModel, settings: Settings) -> Limits:
    networks, device, speculation = _networks(costs, settings), costs.settings.get("device"), settings.speculation
    on_gpu = device == "cuda"  # a card has its memory to itself, whatever its host has
    memory, sharers = (costs.memory_bytes, 1) if on_gpu else host_memory(settings.parallel, costs.memory_bytes)
    weights = sum(each.weight_bytes for each in networks)
    if device == "cpu":  # a host's workers map one copy
        weights //= weight_sharers(settings.parallel)
    rolling, window = costs.target.rolling, costs.target.window
    footprint = Footprint(
        weights=weights,
        per_page_token=sum(each.kv_bytes_per_token for each in networks) - rolling.bytes_per_token,
        per_step_token=costs.activation_bytes_per_token,
        per_output=output_bytes(costs.vocab_size, speculation, on_gpu=on_gpu),
        on_gpu=on_gpu,
        per_rolling_page=rolling.page_bytes(settings.cache.page_size),
        window=window.positions if window and rolling.bytes_per_token else 0,
        per_draft=rolling.bytes_per_draft,
        scratch=costs.scratch_bytes,
    )
    drafts = (speculation.draft_steps or costs.most_drafts) if speculation.speculative_algorithm else 0
    try:
        return fit_limits(settings, costs.max_positions, drafts, footprint, memory, sharers)
    except LaunchError as error:
        if settings.fleet.disaggregation_mode != "prefill":
            raise
        # The decode workers, which come first, did fit.
        raise LaunchError(
            f"--prefill-tp-size {settings.parallel.tp_size} is too few ranks for a prefill worker: {error}"
        ) from None
