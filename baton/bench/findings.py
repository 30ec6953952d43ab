"""What the runs of one `baton bench` found: said as they end, written to files, and drawn."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from baton.bench.load.description import Load
from baton.bench.load.results import Summary, Targets, summarize
from baton.bench.load.trace import format_trace
from baton.bench.plot import draw
from baton.bench.prompts import Dialect
from baton.bench.report import summary_table, sweep_panels
from baton.bench.run import Run
from baton.outputs import write_text
from engine.errors import LaunchError

REPORT_VERSION = 1  #: The results of `baton bench` (`version`)


class Findings:
    """Rewrites its files after each run, so that an interrupted sweep keeps what it had."""

    def __init__(self, base_url: str, targets: Targets, output: str | None, record: str | None) -> None:
        self._targets, self._output, self._record = targets, output, record
        self._runs: list[tuple[Load, Summary]] = []
        self._json: dict[str, Any] = {"version": REPORT_VERSION, "base_url": base_url, "targets": asdict(targets)}

    def add(self, load: Load, dialect: Dialect, one: Run, unfinished: int) -> None:
        summary, title = summarize(one.results, self._targets), title_of(load)
        if unfinished:
            say(f"Stopped at {title}: {unfinished:,} requests had not ended, and are left out.")
        if not one.results:
            return
        self._runs.append((load, summary))
        for reason, count in summary.failures.items():
            say(
                f"At {title}, {count:,} failed with {reason}" + (f": {why}" if (why := one.details.get(reason)) else "")
            )
        for doubt, count in one.doubts.items():
            say(f"At {title}, {count:,} requests {doubt}.")
        self._json |= {"model": dialect.model, "prompts": dialect.form}
        self._json.setdefault("runs", []).append(
            {
                "load": load.as_json(),
                "salt": one.salt,
                "unfinished": unfinished,
                "failure_examples": one.details,
                "warnings": one.doubts,
                "summary": asdict(summary),
            }
        )
        if self._output:
            write_text(Path(self._output), json.dumps(self._json, indent=2) + "\n")
        if self._record:
            write_text(Path(self._record), "".join(format_trace(one.sent)))

    def print_table(self) -> None:
        if self._runs:
            print(summary_table({title_of(load): summary for load, summary in self._runs}), flush=True)

    def draw(self, path: Path, swept: str) -> None:
        """`swept` is the field in which the loads differ."""
        if self._runs:
            xs, summaries = [getattr(load, swept) for load, _ in self._runs], [summary for _, summary in self._runs]
            label = "Arrivals a second" if swept == "rate" else "Concurrency"
            draw(path, self._json["model"] or self._json["base_url"], sweep_panels(label, xs, summaries, self._targets))

    def check_failures(self, most_share: float) -> None:
        for load, summary in self._runs:
            if summary.failed / summary.requests > most_share:
                raise LaunchError(f"{summary.failed:,} of {summary.requests:,} requests failed at {title_of(load)}")


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def title_of(load: Load) -> str:
    pace = [f"{name} {value:g}" for name in ("rate", "concurrency") if (value := getattr(load, name))]
    return ", ".join(pace) or ("the trace's times" if load.trace else "full speed")
