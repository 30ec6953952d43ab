"""Runs simulated fleets through random faults, and replays the seed of one that fails."""

import argparse
import logging
import multiprocessing
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from baton.sim.faults.trial import Trial

_BATCH, _MOST_FAILURES = 10, 20


class Summary(NamedTuple):
    seen: Counter[str]  # for each fault and mechanism, the seeds in which it occurred
    failures: dict[int, str]


def run_seeds(seeds: Iterable[int], most_failures: int = _MOST_FAILURES) -> Summary:
    summary = Summary(Counter(), {})
    logging.disable(logging.WARNING)  # of workers that are lost on purpose
    try:
        for seed in seeds:
            try:
                summary.seen.update(Trial(seed).run().keys())
            except Exception as error:
                summary.failures[seed] = f"{type(error).__name__}: {error}"
                if len(summary.failures) == most_failures:
                    break
    finally:
        logging.disable(logging.NOTSET)
    return summary


def run_batches(seeds: range, jobs: int) -> Iterator[Summary]:
    """In order, on so many processes."""
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    if jobs == 1:
        yield from map(run_seeds, batches)
        return
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        yield from pool.imap(run_seeds, batches)


def replay(seed: int) -> bool:
    """Print every event of one seed, among the real code's own warnings."""
    logging.basicConfig(stream=sys.stdout, format="           %(name)s: %(message)s")
    try:
        Trial(seed, print).run()
    except Exception:
        traceback.print_exc(file=sys.stdout)
        print(f"seed {seed} failed")
        return False
    print(f"seed {seed} passed")
    return True


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m baton.sim.faults", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--seeds", type=int, default=1000, help="how many seeds to run (default: 1000)")
    choice.add_argument("--seed", type=int, help="replay this seed, with its event log")
    parser.add_argument("--first", type=int, default=0, help="the first of --seeds (default: 0)")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run them on (default: 1)")
    options = parser.parse_args(arguments)
    if min(options.seeds, options.jobs) < 1 or options.first < 0 or (options.seed or 0) < 0:
        parser.error("--seeds and --jobs must be at least 1, and a seed at least 0")
    if options.seed is not None:
        return 0 if replay(options.seed) else 1
    seeds, console = range(options.first, options.first + options.seeds), Console(stderr=True)
    (seen, failures), batches = Summary(Counter(), {}), run_batches(seeds, options.jobs)
    total, is_hidden = len(seeds) / _BATCH, not console.is_terminal
    for batch in track(batches, "seeds", total, console=console, transient=True, disable=is_hidden):
        seen += batch.seen
        failures |= batch.failures
        if len(failures) >= _MOST_FAILURES:
            break
    for name, count in sorted(seen.items()):
        print(f"{count:7}  {name}")
    for seed, why in failures.items():
        print(f"seed {seed}: {why}")
    print(f"failed; replay one with --seed {min(failures)}" if failures else f"all {len(seeds)} seeds passed")
    return 1 if failures else 0
