"""One line about the fleet at regular times, for as long as anything happens."""

import asyncio
import logging
import time
from collections import Counter

from disagg.routing.fleet import Fleet
from disagg.routing.membership import WorkerStatus
from server.monitoring.metrics import RANK_COUNTERS, Metrics

log = logging.getLogger(__name__)

_Totals = Counter[tuple[str, str]]  # by rank, so that one which leaves takes nothing from the others' counts


async def log_status(fleet: Fleet, metrics: Metrics, interval: float) -> None:
    before, began = _totals(fleet, metrics), time.monotonic()
    while interval:
        await asyncio.sleep(interval)
        totals, now, new = _totals(fleet, metrics), time.monotonic(), Counter[str]()
        for (_, name), count in (totals - before).items():
            new[name] += count
        if new or fleet.open_requests:
            log.info("%s", _line(fleet, new, now - began))
        before, began = totals, now


def _serving(fleet: Fleet) -> list[WorkerStatus]:
    """Tensor-parallel followers repeat their leader's figures, and are left out."""
    return [rank for rank in fleet.membership.statuses() if rank.role != "prefill" and rank.leads]


def _totals(fleet: Fleet, metrics: Metrics) -> _Totals:
    totals = Counter({("", "tokens"): metrics.generated_tokens, ("", "429"): metrics.responses[429]})
    for rank in _serving(fleet):
        totals.update({(f"{rank.id}.{rank.rank}", name): int(rank.counters.get(name, 0)) for name in RANK_COUNTERS})
    return totals


def _line(fleet: Fleet, new: Counter[str], seconds: float) -> str:
    ranks = _serving(fleet)
    parts = [
        f"{fleet.open_requests} open",
        f"{sum(rank.running for rank in ranks)} running",
        f"{sum(rank.queued for rank in ranks)} queued",
        f"{new['prompt_tokens'] / seconds:.1f} prompt tok/s",
        f"{new['tokens'] / seconds:.1f} output tok/s",
    ]
    if pages := sum(rank.pages_total for rank in ranks):
        parts.append(f"KV {sum(rank.pages_in_use for rank in ranks) / pages:.0%}")
    if pages := sum(rank.rolling_pages_total for rank in ranks):
        parts.append(f"rolling pages {sum(rank.rolling_pages_in_use for rank in ranks) / pages:.0%}")
    if new["prompt_tokens"]:
        parts.append(f"cache hits {new['cached_tokens'] / new['prompt_tokens']:.0%}")
    if new["spec_draft_tokens"]:
        parts.append(f"drafts accepted {new['spec_accepted_tokens'] / new['spec_draft_tokens']:.0%}")
    if new["429"]:
        parts.append(f"{new['429']} refused for overload")
    if fleet.released:
        parts.append(f"{' and '.join(fleet.released)} released")
    return ", ".join([*parts, "paused"] if fleet.paused else parts)
