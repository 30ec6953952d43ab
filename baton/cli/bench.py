"""`baton bench`: measures any OpenAI-compatible server under a load."""

import asyncio
import json
import re
import signal
from dataclasses import asdict, replace
from typing import Any, Literal

import uvloop

from baton.bench.client import first_model, open_session
from baton.bench.load.description import MAX_REQUESTS, Load
from baton.bench.load.generate import LOAD_OPTIONS, build_load, make_requests
from baton.bench.load.results import Summary, Targets, summarize
from baton.bench.load.trace import format_trace
from baton.bench.plot import check_plot_path, draw
from baton.bench.prompts import TOKEN_IDS, Dialect, Form, token_ids_below
from baton.bench.report import summary_table, sweep_panels
from baton.bench.run import Run, fresh_salt, warm_up
from baton.cli.asking import checked_url
from baton.console import Progress, say
from baton.launch.network import raise_file_limit
from baton.options import parse_options
from baton.options.option import options_of
from baton.outputs import check_outputs, write_text
from engine.errors import LaunchError
from engine.settings import SettingsGroup, secret, setting

REPORT_VERSION = 1  #: The results of `baton bench` (`version`)


class Bench(SettingsGroup):
    base_url: str = setting("http://127.0.0.1:30000", "The server's address, with or without /v1.")
    model: str | None = setting(None, "The model to ask for. Default: the first that the server lists.")
    prompts: Literal["auto", "ids", "text", "chat"] = setting(
        "auto", "Completions of token ids or of text, or chat. auto tries ids, then text."
    )
    vocab_size: int | None = setting(
        None, f"Needed for token ids if the model has fewer than {TOKEN_IDS.stop:,}.", low=2, high=1 << 31
    )
    extra_body: str = setting("", 'A JSON object of fields for every request, such as {"temperature": 0.7}.')
    salt: str | None = setting(None, "Decides the prompts' tokens. Default: new for each run, so that no cache helps.")
    timeout: float = setting(600.0, "Seconds after which a request has failed.", positive=True)
    max_failed_share: float = setting(
        0.0, "The exit status is 1 if more than this share of a run's requests fail.", low=0, high=1
    )
    api_key: str | None = secret("The server's key.")
    api_key_file: str | None = setting(None, "A file that holds the server's key.")
    rates: list[float] | None = setting(None, "A sweep: one run at each of these rates, such as 1,2,4.", positive=True)
    concurrencies: list[int] | None = setting(
        None, "A sweep: one run at each of these concurrencies.", low=1, high=MAX_REQUESTS
    )
    output: str | None = setting(None, "A file for the results, as JSON.")
    record: str | None = setting(None, "A file for a trace of what was sent, for --trace or `baton predict`.")
    plot: str | None = setting(None, "A .png, .svg or .pdf file for a plot of the sweep.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rates and self.concurrencies:
            raise LaunchError("--rates cannot go with --concurrencies")
        if self.plot and not (self.rates or self.concurrencies):
            raise LaunchError("--plot needs a sweep: give --rates or --concurrencies")
        if self.record and (self.rates or self.concurrencies):
            raise LaunchError("--record takes one run, not a sweep")
        if self.plot:
            check_plot_path(self.plot)


def parse(arguments: list[str]) -> tuple[Bench, Dialect, list[Load], Targets]:
    given = parse_options("bench", arguments, [*options_of(Bench), *LOAD_OPTIONS])
    bench, load, targets = given.build(Bench), build_load(given), given.build(Targets)
    check_outputs(given, output=bench.output or None, record=bench.record or None, plot=bench.plot or None)
    with given.blaming():
        return replace(bench, base_url=_base_url(bench.base_url)), _dialect(bench), _loads(bench, load), targets


def run(arguments: list[str]) -> None:
    bench, dialect, loads, targets = parse(arguments)
    findings = _Findings(bench, targets)
    try:
        uvloop.run(_measure(bench, dialect, loads, findings))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        if findings.summaries:
            findings.show()
    for load, summary in findings.summaries.items():
        if summary.failed / summary.requests > bench.max_failed_share:
            raise LaunchError(f"{summary.failed:,} of {summary.requests:,} requests failed at {load.title}")


class _Findings:
    """Rewrites its files after each run, so that an interrupted sweep keeps what it had."""

    def __init__(self, bench: Bench, targets: Targets) -> None:
        self.summaries: dict[Load, Summary] = {}
        self._bench, self._targets = bench, targets
        self._json: dict[str, Any] = {"version": REPORT_VERSION, "base_url": bench.base_url, "targets": asdict(targets)}

    def add(self, load: Load, dialect: Dialect, one: Run, unfinished: int) -> None:
        if unfinished:
            say(f"Stopped at {load.title}: {unfinished:,} requests had not ended, and are left out.")
        if not one.results:
            return
        summary = self.summaries[load] = summarize(one.results, self._targets)
        for reason, count in summary.failures.items():
            why = one.details.get(reason)
            say(f"At {load.title}, {count:,} failed with {reason}" + (f": {why}" if why else ""))
        for doubt, count in one.doubts.items():
            say(f"At {load.title}, {count:,} requests {doubt}.")
        found = {
            "load": load.as_json(),
            "salt": one.salt,
            "unfinished": unfinished,
            "failure_examples": one.details,
            "warnings": one.doubts,
            "summary": asdict(summary),
        }
        self._json |= {"model": dialect.model, "prompts": dialect.form, "runs": [*self._json.get("runs", ()), found]}
        if self._bench.output:
            write_text(self._bench.output, json.dumps(self._json, indent=2) + "\n")
        if self._bench.record:
            write_text(self._bench.record, "".join(format_trace(one.sent)))

    def show(self) -> None:
        bench, summaries = self._bench, self.summaries
        print(summary_table({load.title: summary for load, summary in summaries.items()}), flush=True)
        if bench.plot:
            label, swept = ("Arrivals a second", "rate") if bench.rates else ("Concurrency", "concurrency")
            panels = sweep_panels(label, {getattr(load, swept): summaries[load] for load in summaries}, self._targets)
            draw(bench.plot, self._json["model"] or bench.base_url, panels)


async def _measure(bench: Bench, dialect: Dialect, loads: list[Load], findings: _Findings) -> None:
    planned = [make_requests(load) for load in loads]
    if task := asyncio.current_task():
        for stop in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
    raise_file_limit()
    async with open_session(bench.api_key, bench.timeout) as session:
        model = bench.model or await first_model(session, bench.base_url)
        dialect = replace(dialect, model=model, wants_reply_ids=any(each.turn for each in planned[0]))
        forms: list[Form] = ["ids", "text"] if bench.prompts == "auto" else [bench.prompts]
        dialect, problems = await warm_up(session, bench.base_url, dialect, forms)
        if problems:
            fields = "" if dialect.extended else " with only OpenAI's fields, so replies may end early"
            say(f"Sending {dialect.form} prompts{fields}. The server's first answer: {problems[0]}")
        for index, (load, requests) in enumerate(zip(loads, planned, strict=True)):
            salt = fresh_salt() if bench.salt is None else bench.salt + (f".{index}" if index else "")
            one = Run(session, bench.base_url, dialect, salt)
            try:
                with Progress(load.title, "Measuring") as progress:
                    progress.show(0)
                    await one.send(requests, load.concurrency, progress.show)
            finally:
                findings.add(load, dialect, one, len(requests) - len(one.results))


def _base_url(text: str) -> str:
    """Where /completions is."""
    parts = checked_url(text, "--base-url")
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}" + ("" if re.search(r"/v\d", path) else "/v1")


def _dialect(bench: Bench) -> Dialect:
    try:
        extra = json.loads(bench.extra_body or "{}")
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise LaunchError('--extra-body must be a JSON object, such as {"temperature": 0.7}')
    if own := extra.keys() & {"prompt", "messages", "stream", "n"}:
        raise LaunchError(f"--extra-body cannot set {min(own)}: each request streams one reply to its own prompt")
    return Dialect(token_ids=token_ids_below(bench.vocab_size or TOKEN_IDS.stop), extra=extra)


def _loads(bench: Bench, load: Load) -> list[Load]:
    sweep, swept = ("rates", "rate") if bench.rates else ("concurrencies", "concurrency")
    if (values := getattr(bench, sweep)) is None:
        return [load]
    if getattr(load, swept) is not None:
        raise LaunchError(f"--{sweep} cannot go with --{swept}")
    return [replace(load, **{swept: value}) for value in dict.fromkeys(values)]
