"""Draws the speeds in the files that `compare --output` wrote, with a row for each model.

python -m benchmarks.compare_plot 135M.json 1.7B.json --output docs/speed.png
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.trials import SPEED

TITLES = {"decode": "One stream", "prefill": "Prefill", "serve16": "16 streams"}
COLOURS = {
    "Baton": "#d9480f",
    "llama-server": "#495057",
    "ik_llama.cpp": "#adb5bd",
    "vLLM": "#1c7ed6",
    "SGLang": "#2f9e44",
}
WEIGHTS = {"bf16": "Unquantized", "int8": "8-bit", "int4": "4-bit"}  # the peers have types of their own
_BAR = 0.21


def draw(axes: Axes, formats: dict[str, Any], load: str) -> None:
    for place, results in enumerate(formats.values()):
        scores = results["loads"][load]
        for index, (name, score) in enumerate(scores.items()):
            server, speed = name.split()[0], median(figures[SPEED] for figures in score["rounds"])
            middle = place + _BAR * (index - (len(scores) - 1) / 2)
            bar = axes.bar(middle, speed, _BAR, color=COLOURS.get(server), label=server)
            axes.bar_label(bar, fmt="%.3g" if speed < 100 else "%.0f", fontsize=6.5)
    axes.set_xticks(range(len(formats)), [WEIGHTS[each] for each in formats])
    axes.set_yticks([])
    axes.spines[["top", "right", "left"]].set_visible(False)


def plot(reports: list[dict[str, Any]]) -> Figure:
    models: dict[str, dict[str, Any]] = {}
    for report in reports:
        models.setdefault(Path(report["model"]).name.removesuffix("-Instruct"), {}).update(report["formats"])
    figure = Figure(figsize=(10, 0.6 + 1.5 * len(models)), layout="constrained")
    rows = figure.subplots(len(models), len(TITLES), squeeze=False)
    for row, (model, formats) in zip(rows, models.items(), strict=True):
        row[0].set_ylabel(model, fontsize=9)
        for axes, load in zip(row, TITLES, strict=True):
            draw(axes, formats, load)
    for axes, title in zip(rows[0], TITLES.values(), strict=True):
        axes.set_title(f"{title}, tokens a second", fontsize=10, pad=10)
    bars, servers = rows[0][0].get_legend_handles_labels()
    legend = dict(zip(servers, bars, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    plot([json.loads(path.read_text()) for path in options.reports]).savefig(options.output, dpi=130)
