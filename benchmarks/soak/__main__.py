"""Runs every feature at once under updates, releases and kills, and checks each reply against a plain engine.

python -m benchmarks.soak --minutes 30 --seed 1   # needs `make services`
python -m benchmarks.soak --minutes 0 --model HuggingFaceTB/SmolLM2-135M-Instruct -- --page-size 8
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

from benchmarks.soak.checkpoints import write_models
from benchmarks.soak.fault import Fault
from benchmarks.soak.leftovers import in_shared_memory
from benchmarks.soak.resources import Trend, check_flat
from benchmarks.soak.schedule import Soak, soak


def run(run: Soak, minutes: float, folder: Path) -> None:
    def report() -> None:
        totals = run.totals()
        counts = (f"{totals[name]:,} {name}" for name in ("exact replies", "updates", "failovers", "rests"))
        print(f"{(time.monotonic() - began) / 60:5.1f} min:", ", ".join(counts), flush=True)
        series = {f"{owner}: {quantity}": values for (owner, quantity), values in run.resources.series.items()}
        (folder / "resources.json").write_text(json.dumps(series))

    began = time.monotonic()
    run.do_everything_once()
    report()
    if minutes:
        run.go_on_until(began + 60 * minutes, report)
    print("\n| Counted | |\n|---|---|")
    for name, count in sorted(run.totals().items()):
        print(f"| {name} | {count:,} |")
    if minutes:
        show_trends(run.resources.trends())
        check_flat(run.resources.trends())
    run.stop()


def show_trends(trends: list[Trend]) -> None:
    print("\n| At rest | Samples | From the middle third to the last |\n|---|---|---|")
    for (owner, samples), own in groupby(trends, lambda trend: (trend.owner, trend.samples)):
        changes = (f"{each.middle:.4g} to {each.last:.4g} {each.quantity}" for each in own if each.middle or each.last)
        print(f"| {owner} | {samples} | {', '.join(changes)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help="at least; 0 does each disturbance once")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model-path", "--model", help="of one file; default: a tiny hybrid mixture of experts")
    parser.add_argument("--quantization", default="int4", help="or '' for none")
    parser.add_argument("--think", type=float, default=0, help="mean seconds that a client waits between requests")
    parser.add_argument("flags", nargs="*", help="after --, more flags for the workers")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is stopped too
    folder = Path(tempfile.mkdtemp(prefix="baton-soak-", dir="/tmp"))
    print(f"The fleet's logs are in {folder}, which is kept if the run fails.", flush=True)
    models = write_models(folder, options.model_path, options.quantization or None)
    before = in_shared_memory()
    try:
        with soak(folder, models, options.seed, options.think, options.flags) as started:
            run(started, options.minutes, folder)
        if left := in_shared_memory() - before:
            raise Fault(f"the fleet has left {', '.join(map(str, sorted(left)))}, unless another program made them")
    except Fault as fault:
        sys.exit(f"FAILED: {fault}")
    shutil.rmtree(folder)
    print("\nPassed.")


if __name__ == "__main__":
    main()
