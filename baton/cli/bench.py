"""`baton bench`: measures any OpenAI-compatible server under a load."""

import asyncio
import json
import re
import signal
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import uvloop

from baton.bench.client import first_model, open_session
from baton.bench.findings import Findings, say, title_of
from baton.bench.load.description import MAX_REQUESTS, Load
from baton.bench.load.generate import make_requests
from baton.bench.load.results import Targets
from baton.bench.options import LOAD_OPTIONS, build_load
from baton.bench.plot import check_plot_path
from baton.bench.prompts import TOKEN_IDS, Dialect, Form, token_ids_below
from baton.bench.run import Run, fresh_salt, warm_up
from baton.console import Progress
from baton.launch.network import raise_file_limit
from baton.options import parse_options
from baton.options.option import SETTINGS, options_of
from engine.errors import LaunchError
from engine.settings import SettingsGroup, flag_of, setting
from baton.outputs import check_outputs

_SWEEPS = {"rates": "rate", "concurrencies": "concurrency"}
_FILES = ("output", "record", "plot")
_KEY_HELP = {"api_key": "The server's key.", "api_key_file": "A file that holds the server's key."}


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
    rates: list[float] | None = setting(None, "A sweep: one run at each of these rates, such as 1,2,4.", positive=True)
    concurrencies: list[int] | None = setting(
        None, "A sweep: one run at each of these concurrencies.", low=1, high=MAX_REQUESTS
    )
    output: str | None = setting(None, "A file for the results, as JSON.")
    record: str | None = setting(None, "A file for a trace of what was sent, for --trace or `baton predict`.")
    plot: str | None = setting(None, "A .png, .svg or .pdf file for a plot of the sweep.")

    @property
    def sweep(self) -> str | None:
        return next((name for name in _SWEEPS if getattr(self, name)), None)


class Plan(NamedTuple):
    bench: Bench
    key: str | None
    base_url: str
    dialect: Dialect
    loads: list[Load]
    targets: Targets


def parse(arguments: list[str]) -> Plan:
    keys = [replace(each, help=_KEY_HELP[each.name]) for each in SETTINGS if each.name in _KEY_HELP]
    given = parse_options("bench", arguments, [*options_of(Bench), *keys, *LOAD_OPTIONS])
    bench, load, targets = given.build(Bench), build_load(given), given.build(Targets)
    with given.blaming():
        base_url, dialect, loads = _base_url(bench.base_url), _dialect(bench), _loads(bench, load)
        _check_files(bench, [load.trace, given.config])
    return Plan(bench, given.values.get("api_key"), base_url, dialect, loads, targets)


def run(arguments: list[str]) -> None:
    plan = parse(arguments)
    bench, findings = plan.bench, Findings(plan.base_url, plan.targets, plan.bench.output, plan.bench.record)
    try:
        uvloop.run(_measure(plan, findings))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        findings.print_table()
        if bench.plot and bench.sweep:
            findings.draw(Path(bench.plot).expanduser(), _SWEEPS[bench.sweep])
    findings.check_failures(bench.max_failed_share)


async def _measure(plan: Plan, findings: Findings) -> None:
    bench, key, base_url, dialect, loads, _ = plan
    planned = [make_requests(load) for load in loads]
    if task := asyncio.current_task():
        for stop in (signal.SIGINT, signal.SIGTERM):  # a script's background job starts with SIGINT ignored
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
    raise_file_limit()
    async with open_session(key, bench.timeout) as session:
        model = bench.model or await first_model(session, base_url)
        dialect = replace(dialect, model=model, wants_reply_ids=any(each.turn for each in planned[0]))
        forms: list[Form] = ["ids", "text"] if bench.prompts == "auto" else [bench.prompts]
        dialect, problems = await warm_up(session, base_url, dialect, forms)
        if problems:
            fields = "" if dialect.extended else " with only OpenAI's fields, so replies may end early"
            say(f"Sending {dialect.form} prompts{fields}. The server's first answer: {problems[0]}")
        for index, (load, requests) in enumerate(zip(loads, planned, strict=True)):
            salt = fresh_salt() if bench.salt is None else bench.salt + (f".{index}" if index else "")
            one = Run(session, base_url, dialect, salt)
            try:
                with Progress(title_of(load), "Measuring") as progress:
                    progress.show(0)
                    await one.send(requests, load.concurrency, progress.show)
            finally:
                findings.add(load, dialect, one, len(requests) - len(one.results))


def _base_url(text: str) -> str:
    """Where /completions is. The text is not quoted in an error, as it may hold a key."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        usable = (
            parts.scheme in ("http", "https") and parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        )
    except ValueError:
        usable = False
    if not usable or parts.username is not None or parts.query:
        raise LaunchError("--base-url must look like http://127.0.0.1:30000, with no user, key or query in it")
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
    if (sweep := bench.sweep) is None:
        return [load]
    if bench.rates and bench.concurrencies:
        raise LaunchError("--rates cannot go with --concurrencies")
    if getattr(load, swept := _SWEEPS[sweep]) is not None:
        raise LaunchError(f"--{sweep} cannot go with {flag_of(swept)}")
    return [replace(load, **{swept: value}) for value in dict.fromkeys(getattr(bench, sweep))]


def _check_files(bench: Bench, inputs: list[str | Path | None]) -> None:
    if bench.plot and not bench.sweep:
        raise LaunchError("--plot needs a sweep: give --rates or --concurrencies")
    if bench.record and bench.sweep:
        raise LaunchError("--record takes one run, not a sweep")
    if bench.plot:
        check_plot_path(Path(bench.plot))
    outputs = {flag_of(field): Path(name) for field in _FILES if (name := getattr(bench, field))}
    check_outputs(outputs, (Path(each) for each in inputs if each))
