"""Measures this machine's limits, then Baton beside its peers, over HTTP, in alternating rounds.

python -m benchmarks.compare --llama-server PATH --gguf 135M-bf16.gguf [--vllm PATH] [flags for baton serve]

decode is one stream of 16 tokens in and 128 out, prefill 1,024 in and 1 out, and serve16 16 at once, 128 in and 128
out. In interference, four streams run while four 1,536-token prompts arrive, and the peers use 64-token chunks.
"Limit" is the share of the best speed that the machine's bandwidth and arithmetic allow. A lead above 1 is better for
Baton, for latencies too. All servers start together, so they must fit in memory together.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from baton.bench.client import first_model, open_session
from baton.bench.load.description import Lengths, Load
from baton.bench.load.results import Targets
from baton.bench.prompts import Dialect, token_ids_below
from baton.bench.report import figure
from baton.bench.run import fresh_salt, warm_up
from benchmarks import trials
from benchmarks.contenders import Command, Contender, add_arguments, contenders_of
from benchmarks.limits import Ceiling, measure_machine
from benchmarks.servers import Server, launched, parser_for
from benchmarks.trials import Figures, Round, Trial, TrialError
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.machine.cores import usable_cores
from engine.weights.files import model_folder

LOADS = ("decode", "prefill", "serve16", "interference", "chat", "goodput")
COUNTERS = {"baton_remote_prefill_tokens_total": "prefilled remotely", "baton_spec_accepted_tokens_total": "accepted"}
IDLE_CORES, WATCH_SECONDS, WATCHES = 0.1, 0.25, 4


@dataclass
class Endpoint:
    """A running server. It is suspended between its turns if it spins while idle."""

    url: str
    server: Server | None
    dialect: Dialect
    stop: Callable[[], None] = lambda: None
    spins: bool = False

    def call(self, measure: Callable[[Round], Awaitable[Any]], number: int, salt: str) -> Any:
        async def in_session() -> Any:
            async with open_session() as session:
                return await measure(Round(session, f"{self.url}/v1", self.dialect, number, salt))

        return uvloop.run(in_session())

    def counters(self) -> dict[str, float]:
        return {name: self.server.counter(name) for name in COUNTERS} if self.server else {}

    async def warm(self, turn: Round) -> None:
        wanted = replace(self.dialect, model=await first_model(turn.session, turn.base_url))
        self.dialect, _ = await warm_up(turn.session, turn.base_url, wanted, ["ids", "text"])
        await replace(turn, dialect=self.dialect).run(trials.fixed(2, 80, 4))

    @contextmanager
    def awake(self) -> Iterator[None]:
        if self.server and self.spins:
            self.server.resume()
            time.sleep(WATCH_SECONDS)  # for its overdue timers
        try:
            yield
        finally:
            if self.server and not self.spins:
                self.spins = all(self.server.cores_in_use(WATCH_SECONDS) > IDLE_CORES for _ in range(WATCHES))
            if self.server and self.spins:
                time.sleep(WATCH_SECONDS)  # to drop the requests that were cancelled
                self.server.suspend()


@dataclass
class Score:
    """One contender on one load."""

    command: Command
    limit: float | None
    rounds: list[Figures] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)
    suspended_when_idle: bool = False
    error: str | None = None


def start_all(stack: ExitStack, contenders: list[Contender], loads: list[str], dialect: Dialect) -> dict[Any, Endpoint]:
    """An endpoint for each contender's name and load. Loads that need the same command share one."""
    starting = {}
    for each in (each for each in contenders if not each.url):
        for command in dict.fromkeys(map(each.command_for, loads)):
            own = stack.enter_context(ExitStack())
            starting[each.name, command] = own.enter_context(launched(command, each.environment)), own.close
    endpoints = {(each.name, each.command): Endpoint(each.url, None, dialect) for each in contenders if each.url}
    for key, (ready, stop) in starting.items():
        endpoints[key] = Endpoint((server := ready()).url, server, dialect, stop)
    for (name, _), endpoint in endpoints.items():
        try:
            with endpoint.awake():
                endpoint.call(endpoint.warm, 0, fresh_salt())
        except (LaunchError, TrialError) as error:
            raise SystemExit(f"{name}: {error}") from None
    return {(each.name, load): endpoints[each.name, each.command_for(load)] for each in contenders for load in loads}


def play(trial: Trial, rounds: int, players: list[tuple[Contender, Endpoint, Score]]) -> None:
    """The order turns round, so that a machine that speeds up or slows down favours nobody."""
    for number in range(rounds):
        salt = fresh_salt()
        for contender, endpoint, score in players[:: -1 if number % 2 else 1]:
            if score.error:
                continue
            with endpoint.awake():
                before = endpoint.counters() if contender.is_baton else {}
                try:
                    score.rounds.append(endpoint.call(trial.measure, number, salt))
                except TrialError as error:
                    score.error = str(error)
                    continue
                for name, count in endpoint.counters().items() if before else ():
                    score.counters[name] = score.counters.get(name, 0) + count - before[name]
            score.suspended_when_idle = endpoint.spins


def advantage(name: str, ours: Score, theirs: Score) -> list[float]:
    """For each round, how many times better the first is."""
    pairs = [(mine[name], other[name]) for mine, other in zip(ours.rounds, theirs.rounds, strict=False)]
    pairs = [pair[::-1] if name.endswith("ms") else pair for pair in pairs]
    return [above / below for above, below in pairs if below]


def rows(load: str, scores: dict[str, Score], ours: list[str]) -> Iterator[list[str]]:
    for name in next((score.rounds[0] for score in scores.values() if score.rounds), ()):
        for server, score in scores.items():
            if not (values := [figures[name] for figures in score.rounds]):
                continue
            share = f"{median(values) / score.limit:.0%} of {figure(score.limit)}" if score.limit else ""
            ratios = [advantage(name, scores[each], score) if each != server else [] for each in ours]
            cells = [_spread(each, "{:.2f}".format, "×") if each else "" for each in ratios]
            counted = score.counters.items() if name == next(iter(score.rounds[0])) else ()
            work = ", ".join(f"{count / len(values):,.0f} {COUNTERS[each]}" for each, count in counted if count)
            yield [f"`{load}`", name, server, _spread(values, figure), share, *cells, work]
    for server, score in scores.items():
        if score.error:
            yield [f"`{load}`", "", server, f"failed: {score.error}", "", *[""] * len(ours), ""]


def _spread(values: list[float], spell: Callable[[float], str], unit: str = "") -> str:
    return spell(median(values)) + unit + (f" ({spell(min(values))} to {spell(max(values))})" if values[1:] else "")


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = parser_for(__doc__)
    parser.add_argument("--loads", default="decode,prefill,serve16", help=f"some of {','.join(LOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--short", action="store_true", help="outputs a quarter as long, for a large model")
    parser.add_argument("--output", type=Path, help="a JSON file of every round, rewritten after each load")
    add_arguments(parser)
    group = parser.add_argument_group("goodput", "Poisson arrivals; a request is good if it meets all three targets")
    group.add_argument("--rate", type=float, default=0.5)
    group.add_argument("--requests", type=int, default=24)
    group.add_argument("--input-tokens", default="64-1536")
    group.add_argument("--ttft-ms", type=float, default=4000)
    group.add_argument("--tpot-ms", type=float, default=100)
    group.add_argument("--gap-ms", type=float, default=250)
    options, baton_flags = parser.parse_known_args(arguments)
    options.loads = list(dict.fromkeys(each.strip() for each in options.loads.split(",")))
    if not set(options.loads) <= set(LOADS) or options.rounds < 1:
        parser.error(f"--loads takes some of {','.join(LOADS)}, and --rounds at least 1")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    return options, baton_flags


def compare(options: argparse.Namespace, baton_flags: list[str]) -> bool:
    """Whether every server did all its work."""
    part, targets = 4 if options.short else 1, Targets(options.ttft_ms, options.tpot_ms, options.gap_ms)
    mixed = Load(requests=options.requests, rate=options.rate, output_tokens=Lengths(64 // part, 128 // part))
    mixed = replace(mixed, input_tokens=Lengths.parse("--input-tokens", options.input_tokens))
    chosen = {
        "decode": trials.decode(128 // part),
        "prefill": trials.prefill(),
        "serve16": trials.serve16(128 // part),
        "interference": trials.interference(400 // part),
        "chat": trials.chat(256 // part),
        "goodput": trials.goodput(mixed, targets),
    }
    contenders = contenders_of(options, baton_flags, usable_cores())
    model, machine = load_config(model_folder(options.model_path)), measure_machine()
    report = {
        "version": 1,
        "model": options.model_path,
        "short": options.short,
        "machine": asdict(machine),
        "loads": {},
    }
    print(f"{options.model_path} on {machine}", flush=True)
    if "goodput" in options.loads:
        report["goodput"] = {"load": mixed.as_json(), "targets": asdict(targets)}
        print(f"`goodput`: {mixed.rate:g} a second, {mixed.input_tokens} in, {mixed.output_tokens} out; {targets}")
    ours, complete = [each.name for each in contenders if each.is_baton], True
    with ExitStack() as stack:
        endpoints = start_all(stack, contenders, options.loads, Dialect(token_ids=token_ids_below(model.vocab_size)))
        header = ["Load", "Figure", "Server", "Median (range)", "Limit", *(f"{each}'s lead" for each in ours)]
        print()
        _print_row([*header, "Tokens a round"])
        _print_row(["---"] * (len(header) + 1))
        for load in options.loads:
            trial, scores = chosen[load], {}
            for each in contenders:
                ceiling = Ceiling(machine, model, each.weights) if each.weights else None
                scores[each.name] = Score(
                    each.command_for(load), trial.limit(ceiling) if trial.limit and ceiling else None
                )
            players = [(each, endpoints.pop((each.name, load)), scores[each.name]) for each in contenders]
            play(trial, options.rounds, players)
            for row in rows(load, scores, ours):
                _print_row(row)
            complete &= not any(score.error for score in scores.values())
            report["loads"][load] = {name: asdict(score) for name, score in scores.items()}
            if options.output:
                options.output.write_text(json.dumps(report, indent=2) + "\n")
            for _, endpoint, _ in players:
                if not any(endpoint is later for later in endpoints.values()):
                    endpoint.stop()
    return complete


def main(arguments: list[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind, or suspended
    try:
        return 0 if compare(*parse(arguments)) else 1
    except LaunchError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
