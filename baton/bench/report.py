"""Summaries as a table for people, and as panels of a plot."""

import math
from collections.abc import Mapping, Sequence

from baton.bench.load.results import Summary, Targets
from baton.bench.plot import Curve, Panel

_LATENCIES = {
    "ttft_ms": "Time to first token",
    "itl_ms": "Inter-token latency",
    "gap_ms": "Gap between bursts",
    "tpot_ms": "Time per token, by request",
    "e2e_ms": "End to end",
}


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, places)}f}"


def summary_table(summaries: Mapping[str, Summary]) -> str:
    """A column for each summary."""
    cells = [{"": title, **_cells(summary)} for title, summary in summaries.items()]
    return columns([[name, *(each[name] for each in cells)] for name in cells[0]])


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)


def _cells(summary: Summary) -> dict[str, str]:
    cells = {
        "Requests completed": f"{summary.completed:,} of {summary.requests:,}",
        "Seconds": figure(summary.seconds),
        "Prompt tokens (cached)": f"{summary.input_tokens:,} ({summary.cached_tokens:,})",
        "Output tokens": f"{summary.output_tokens:,}",
        "Requests/s": figure(summary.requests_per_second),
        "Prompt tokens/s": figure(summary.input_tokens_per_second),
        "Output tokens/s": figure(summary.output_tokens_per_second),
        "Goodput, requests/s (share)": f"{figure(summary.goodput)} ({summary.good_share:.0%})",
        "Latency, ms": "p50 / p90 / p99",
    }
    for name, title in _LATENCIES.items():
        spread = getattr(summary, name)
        cells[f"  {title}"] = " / ".join(map(figure, (spread.p50, spread.p90, spread.p99))) if spread else "-"
    return cells


def sweep_panels(x_label: str, by_x: Mapping[float, Summary], targets: Targets) -> list[Panel]:
    xs, summaries = zip(*sorted(by_x.items()), strict=True)

    def latency(name: str) -> Panel:
        spreads = [getattr(summary, name) for summary in summaries]
        curves = [Curve(rank, xs, [getattr(each, rank, math.nan) for each in spreads]) for rank in ("p50", "p99")]
        return Panel(x_label, f"{_LATENCIES[name]}, ms", curves, getattr(targets, name))

    served = [Curve("completed", xs, [each.requests_per_second for each in summaries])]
    if targets != Targets():
        served.append(Curve("goodput", xs, [each.goodput for each in summaries]))
    return [Panel(x_label, "Requests/s", served), latency("ttft_ms"), latency("tpot_ms")]
