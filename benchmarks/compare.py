"""Measures this machine's limits, then Baton beside its peers, over HTTP, in alternating rounds.

python -m benchmarks.compare --llama-server PATH --ik-server PATH --gguf bf16.gguf Q8_0.gguf Q4_0.gguf [baton's flags]

decode is one stream of 16 tokens in and 128 out, prefill 1,024 in and 1 out, and serve16 16 at once, 128 in and 128
out. In interference, four streams run while four 1,536-token prompts arrive, and the peers use 64-token chunks.
repeat sends 16 seeded chats alone and then together, and counts those whose 32 tokens stay the same.
A lead is the median of the rounds' ratios, and above 1 is better for Baton, for latencies too. The last table sets
Baton against the peer with the best median.

Formats run one after another, so only one format's servers must fit in memory together. A server starts once for each
set of flags, and is suspended between its turns if it uses CPU while idle.

"Limit" is the share of the best speed that the machine allows for that server's own weights. Their size comes from
Baton's format or from the GGUF file. A shared machine's bandwidth drifts, so it is measured just before Baton's turn in
each round, and the limit is the median.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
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
from benchmarks.limits import METHOD, Ceiling, Machine, measure_machine
from benchmarks.servers import Server, launched, parser_for
from benchmarks.trials import Figures, Round, Trial, TrialError
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.machine.cores import usable_cores
from engine.parts.spec import ModelSpec
from engine.weights.files import model_folder

LOADS = ("decode", "prefill", "serve16", "interference", "chat", "goodput", "repeat")
COUNTERS = {"baton_remote_prefill_tokens_total": "prefilled remotely", "baton_spec_accepted_tokens_total": "accepted"}
SUMMARY = ["Format", "Load", "Figure", "Baton", "Limit", "Best peer", "Its figure", "Its limit", "Baton's lead"]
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


Running = dict[tuple[str, Command], Endpoint]  # by a contender's name and its command


def start_for(load: str, contenders: list[Contender], running: Running, stack: ExitStack, dialect: Dialect) -> None:
    """Adds the endpoints that the load needs. Loads that need the same command share one."""
    starting, added = {}, {}
    for each in contenders:
        if (key := (each.name, each.command_for(load))) in running:
            continue
        if each.url:
            added[key] = Endpoint(each.url, None, dialect)
        else:
            own = stack.enter_context(ExitStack())
            starting[key] = own.enter_context(launched(key[1], each.environment)), own.close
    for key, (ready, stop) in starting.items():
        added[key] = Endpoint((server := ready()).url, server, dialect, stop)
    for (name, _), endpoint in added.items():
        try:
            with endpoint.awake():
                endpoint.call(endpoint.warm, 0, fresh_salt())
        except (LaunchError, TrialError) as error:
            raise SystemExit(f"{name}: {error}") from None
    running |= added


def play(trial: Trial, rounds: int, players: list[tuple[Contender, Endpoint, Score]]) -> list[Machine]:
    """The order turns round, so that a machine that speeds up or slows down favours nobody."""
    machines = []
    for number in range(rounds):
        salt = fresh_salt()
        for contender, endpoint, score in players[:: -1 if number % 2 else 1]:
            if trial.limit and contender is players[0][0] and contender.weights:
                machines.append(measure_machine())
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
    return machines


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
            ratios = [advantage(name, scores[each], score) if each != server else [] for each in ours]
            cells = [_spread(each, "{:.2f}".format, "×") if each else "" for each in ratios]
            counted = score.counters.items() if name == next(iter(score.rounds[0])) else ()
            work = ", ".join(f"{count / len(values):,.0f} {COUNTERS[each]}" for each, count in counted if count)
            yield [f"`{load}`", name, server, _spread(values, figure), _share(name, score), *cells, work]
    for server, score in scores.items():
        if score.error:
            yield [f"`{load}`", "", server, f"failed: {score.error}", "", *[""] * len(ours), ""]


def summary(scores: dict[str, Score], ours: list[str]) -> Iterator[list[str]]:
    """For each figure, the first of ours against the best peer. A server that failed may have been the best."""
    if failed := [server for server, score in scores.items() if score.error]:
        yield ["", f"failed: {', '.join(failed)}", *[""] * 5]
        return
    baton, peers = scores[ours[0]], {server: score for server, score in scores.items() if server not in ours}
    for name in baton.rounds[0]:
        cells = [name, figure(_median(name, baton)), _share(name, baton)]
        medians = {server: _median(name, score) for server, score in peers.items()}
        if not medians:
            yield [*cells, *[""] * 4]
            continue
        best = (min if name.endswith("ms") else max)(medians, key=medians.__getitem__)
        ratios = advantage(name, baton, peers[best])
        lead = _spread(ratios, "{:.2f}".format, "×") if ratios else ""
        yield [*cells, best, figure(medians[best]), _share(name, peers[best]), lead]


def _median(name: str, score: Score) -> float:
    return median(figures[name] for figures in score.rounds)


def _share(name: str, score: Score) -> str:
    return f"{_median(name, score) / score.limit:.0%} of {figure(score.limit)}" if score.limit else ""


def _spread(values: list[float], spell: Callable[[float], str], unit: str = "") -> str:
    return spell(median(values)) + unit + (f" ({spell(min(values))} to {spell(max(values))})" if values[1:] else "")


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_header(cells: list[str]) -> None:
    print()
    _print_row(cells)
    _print_row(["---"] * len(cells))


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = parser_for(f"{__doc__}\n{METHOD}")
    parser.add_argument("--loads", default="decode,prefill,serve16", help=f"some of {','.join(LOADS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shorten", type=int, default=1, metavar="N", help="outputs are this many times shorter")
    parser.add_argument("--short", action="store_const", const=4, dest="shorten", help="--shorten 4, for a large model")
    parser.add_argument("--prefill-tokens", type=int, default=1024, help="a shorter prompt for `prefill`")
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
    if not 1 <= options.shorten <= 32 or not 1 <= options.prefill_tokens <= 1024:
        parser.error("--shorten takes 1 to 32, and --prefill-tokens 1 to 1024")
    if options.output and not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    return options, baton_flags


def run_loads(
    chosen: dict[str, Trial], rounds: int, contenders: list[Contender], model: ModelSpec
) -> Generator[tuple[str, dict[str, Score]], None, None]:
    """Each load's scores. A server runs from the first load that needs it to the last."""
    running: Running = {}
    with ExitStack() as stack:
        for done, (load, trial) in enumerate(chosen.items(), 1):
            start_for(load, contenders, running, stack, Dialect(token_ids=token_ids_below(model.vocab_size)))
            players = []
            for each in contenders:
                score = Score(each.command_for(load), None)
                players.append((each, running[each.name, score.command], score))
            machines = play(trial, rounds, players)
            for each, _, score in players:
                if machines and trial.limit and each.weights:
                    ceilings = [Ceiling(machine, model, each.weights, each.stored) for machine in machines]
                    score.limit = median(map(trial.limit, ceilings))
            yield load, {each.name: score for each, _, score in players}
            needed = {(each.name, each.command_for(later)) for each in contenders for later in list(chosen)[done:]}
            for key in running.keys() - needed:
                running.pop(key).stop()


def compare(options: argparse.Namespace, baton_flags: list[str]) -> bool:
    """Whether every server did all its work."""
    part, targets = options.shorten, Targets(options.ttft_ms, options.tpot_ms, options.gap_ms)
    mixed = Load(requests=options.requests, rate=options.rate, output_tokens=Lengths(64 // part, 128 // part))
    mixed = replace(mixed, input_tokens=Lengths.parse("--input-tokens", options.input_tokens))
    known = {
        "decode": trials.decode(128 // part),
        "prefill": trials.prefill(options.prefill_tokens),
        "serve16": trials.serve16(128 // part),
        "interference": trials.interference(400 // part),
        "chat": trials.chat(256 // part),
        "goodput": trials.goodput(mixed, targets),
        "repeat": trials.repeat(32 // part),
    }
    chosen = {load: known[load] for load in options.loads}
    by_format = contenders_of(options, baton_flags, usable_cores())
    model = load_config(model_folder(options.model_path))
    report = {
        "version": 2,
        "model": options.model_path,
        "shorten": part,
        "prefill_tokens": options.prefill_tokens,
        "formats": {},
    }
    if "goodput" in options.loads:
        report["goodput"] = {"load": mixed.as_json(), "targets": asdict(targets)}
        print(f"`goodput`: {mixed.rate:g} a second, {mixed.input_tokens} in, {mixed.output_tokens} out; {targets}")
    last_table, complete = [], True
    for weights, contenders in by_format.items():
        ours, machine = [each.name for each in contenders if each.is_baton], measure_machine()
        report["formats"][weights] = {"machine": asdict(machine), "loads": {}}
        print(f"{options.model_path} in {weights} on {machine}")
        leads = [f"{each}'s lead" for each in ours]
        _print_header(["Load", "Figure", "Server", "Median (range)", "Limit", *leads, "Tokens a round"])
        with closing(run_loads(chosen, options.rounds, contenders, model)) as results:
            for load, scores in results:
                for row in rows(load, scores, ours):
                    _print_row(row)
                last_table += [[weights, f"`{load}`", *row] for row in summary(scores, ours)]
                complete &= not any(score.error for score in scores.values())
                report["formats"][weights]["loads"][load] = {name: asdict(score) for name, score in scores.items()}
                if options.output:
                    options.output.write_text(json.dumps(report, indent=2) + "\n")
        print()
    print(f"{options.model_path} beside the best peer")
    _print_header(SUMMARY)
    for row in last_table:
        _print_row(row)
    return complete


def main(arguments: list[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left behind, or suspended
    try:
        return 0 if compare(*parse(arguments)) else 1
    except LaunchError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
