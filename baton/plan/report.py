"""Cost models, predictions and searches as text and plots. Whatever rests on an estimate says so."""

import math
from collections.abc import Mapping

from baton.bench.load.results import Summary, Targets
from baton.bench.plot import Curve, Panel
from baton.bench.report import columns, figure, summary_table
from baton.plan.cost import CostModel, RankCosts
from baton.plan.predict import Prediction, Share
from baton.plan.recommend import Candidate
from baton.sim.layout import Batch


def heading(costs: CostModel) -> str:
    basis = "ESTIMATE, not measured" if costs.estimate else "From measured costs"
    return f"{basis}: {costs.settings.get('model_path')} on {costs.hardware}"


def cost_table(costs: CostModel) -> str:
    rank, router, transfer = RankCosts(costs), costs.router, costs.transfer

    def step(rows: int, start: int, length: int) -> Batch:
        pooled = rows * length * int(costs.settings.get("dp_size") or 1)
        return Batch([start] * rows, [length] * rows, 0, rows, 3, pooled)

    seconds = {
        "Decode 1 row after 256 tokens": rank.forward(step(1, 256, 1)),
        "Decode 32 rows after 256 tokens": rank.forward(step(32, 256, 1)),
        "Prefill 512 tokens": rank.forward(step(1, 0, 512)),
        **({"Three drafts for 1 row": rank.draft(step(1, 256, 4))} if costs.drafter else {}),
        "Host, for a step of 32 rows": rank.host(step(32, 256, 1)),
        "Router, for a request": router.per_request,
        "Router, for a worker's message": router.per_message,
        "Router, for a burst of tokens": router.per_burst,
    }
    rates = {
        "KV into or out of the pool": transfer.copy_bytes_per_second,
        "KV link on one host": transfer.local_bytes_per_second,
        "KV link over TCP, encrypted": transfer.encrypted_bytes_per_second,
    }
    rows = [[name, f"{figure(1000 * value)} ms  "] for name, value in seconds.items()]
    return columns(rows + [[name, f"{figure(value / 1e9)} GB/s"] for name, value in rates.items()])


def fleet_name(prefill: int, decode: int) -> str:
    return f"{prefill} prefill + {decode} decode" if prefill else f"{decode} colocated"


def prediction_table(name: str, prediction: Prediction) -> str:
    def shown(share: Share) -> str:
        return f"{share.mean:.0%} ({share.max:.0%})"

    rows = [["In use: mean (busiest)", "Ranks", "Device", "Host", "KV link", "Pool at its peak", "Pool tokens"]]
    for role, use in prediction.roles.items():
        shares = map(shown, (use.device, use.host, use.kv_link, use.pool_peak))
        rows.append([f"  {role}", str(use.ranks), *shares, f"{use.pool_tokens:,}"])
    rows.append(["  router", "", "", f"{prediction.router:.0%}", "", "", ""])
    notes = failure_notes(prediction.summary)
    if retractions := prediction.counters.get("rebootstraps"):
        notes.append(f"{retractions:,.0f} retractions for lack of pages")
    return "\n\n".join(filter(None, [summary_table({name: prediction.summary}), columns(rows), "\n".join(notes)]))


def failure_notes(summary: Summary) -> list[str]:
    return [f"{count:,} requests failed: {reason}" for reason, count in summary.failures.items()]


def candidate_name(candidate: Candidate) -> str:
    return f"{fleet_name(*candidate.workers)}, {_tuning(candidate)}"


def search_table(tried: Mapping[Candidate, Prediction]) -> str:
    rows = [["Fleet", "Goodput, requests/s", "Within targets", "Tokens/s", "TTFT p90, ms", "TPOT p90, ms"]]
    for candidate, prediction in sorted(tried.items(), key=lambda each: -each[1].summary.goodput):
        summary = prediction.summary
        latencies = ("-" if math.isnan(each) else figure(each) for each in _p90s(summary))
        served = figure(summary.goodput), f"{summary.good_share:.0%}", figure(summary.output_tokens_per_second)
        rows.append([candidate_name(candidate), *served, *latencies])
    return columns(rows)


def search_panels(tried: Mapping[Candidate, Prediction], best: Candidate, targets: Targets) -> list[Panel]:
    """Goodput and both latencies against the split: prefill workers buy one latency with the other."""
    splits = sorted({each.workers for each in tried})
    tunings = sorted({each._replace(workers=(0, 0)) for each in tried})
    figures = {each: (found.summary.goodput, *_p90s(found.summary)) for each, found in tried.items()}

    def panel(index: int, label: str, target: float | None, is_logarithmic: bool = False) -> Panel:
        curves = []
        for tuning in tunings:
            line = [tuning._replace(workers=split) for split in splits]
            heights = [figures[each][index] if each in figures else math.nan for each in line]  # a gap where untried
            curves.append(Curve(_tuning(tuning), [prefill for prefill, _ in splits], heights))
        chosen = Curve("_chosen", [best.workers[0]], [figures[best][index]], notes=["recommended"])
        return Panel("Prefill workers (0 is colocated)", label, [*curves, chosen], target, is_logarithmic)

    return [
        panel(0, "Goodput, requests/s", None),
        panel(1, "Time to first token, p90, ms", targets.ttft_ms, is_logarithmic=True),  # a queue makes it huge
        panel(2, "Time per token, p90, ms", targets.tpot_ms),
    ]


def _tuning(candidate: Candidate) -> str:
    return f"chunk {candidate.chunk}" + (f", {candidate.drafts} drafts" if candidate.drafts else "")


def _p90s(summary: Summary) -> list[float]:
    return [spread.p90 if spread else math.nan for spread in (summary.ttft_ms, summary.tpot_ms)]
