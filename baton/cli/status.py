"""`baton status`: a fleet's routers and workers, as one of its routers sees them."""

import json
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from baton.cli.asking import ask
from baton.options import parse_options
from baton.options.option import options_of, settings_besides
from engine.errors import LaunchError
from engine.settings import SettingsGroup, secret, setting

STATUS_VERSION = 1  #: The output of `baton status --json` (`version`)


class Status(SettingsGroup):
    url: str = setting("http://127.0.0.1:30000", "The address of any of the fleet's routers.")
    json: bool = setting(False, "Print JSON instead of tables.")
    api_key: str | None = secret("The server's key.")
    api_key_file: str | None = setting(None, "A file that holds the server's key.")


class Router(Struct):
    id: str
    url: str
    host: str
    release: str
    state: str
    open_requests: int
    weight_version: str


class Worker(Struct):
    id: str
    role: str
    host: str
    release: str
    state: str
    ranks: int
    running: int
    queued: int
    backlog: int
    pages_in_use: int
    pages_total: int
    weight_version: str


class Fleet(Struct):
    version: int
    model: str
    weight_version: str
    paused: bool
    store_is_reachable: bool
    routers: list[Router]
    workers: list[Worker]
    released: list[str]  # the tags of memory that a trainer has
    adapters: dict[str, str]  # the id of each one's content, by its name


def parse(arguments: list[str]) -> Status:
    options = options_of(Status)  # a server's config file may give its key
    return parse_options("status", arguments, options, unused=settings_besides(options)).build(Status)


def run(arguments: list[str]) -> None:
    status = parse(arguments)
    body = ask(status.url, "/server_info", status.api_key)
    try:
        fleet = _fleet(json.loads(body))
    except (ValueError, LookupError, TypeError):
        raise LaunchError(f"{status.url} is not a Baton router, or is of too old a release") from None
    print(json.dumps(msgspec.to_builtins(fleet), indent=2) if status.json else _tables(fleet))


def _fleet(info: dict[str, Any]) -> Fleet:
    ranks = sorted(info["workers"], key=lambda rank: (rank["role"], rank["id"], rank["rank"]))
    return Fleet(
        STATUS_VERSION,
        info["served_model_name"],
        info["weight_version"],
        info["paused"],
        info["store_is_reachable"],
        msgspec.convert(info["routers"], list[Router]),
        [_worker(list(same)) for _, same in groupby(ranks, lambda rank: rank["id"])],
        info.get("released", []),
        info.get("adapters", {}),
    )


def _worker(ranks: list[dict[str, Any]]) -> Worker:
    """Where its ranks differ, all their values are shown. A tensor-parallel follower repeats its leader's figures."""
    words = ("id", "role", "host", "release", "state", "weight_version")
    counts = ("running", "queued", "backlog", "pages_in_use", "pages_total")
    row: dict[str, Any] = {name: ",".join(dict.fromkeys(rank[name] for rank in ranks)) for name in words}
    row |= {name: sum(rank[name] for rank in ranks if rank["leads"]) for name in counts}
    return Worker(ranks=len(ranks), **row)


def _tables(fleet: Fleet) -> str:
    title = f"{fleet.model}, weights {fleet.weight_version}" + ", paused" * fleet.paused
    title += ", memory released" * bool(fleet.released)
    if not fleet.store_is_reachable:
        title += "\nThe state store does not answer: control calls are refused, and the routers below may have changed."
    routers = _table(
        "ROUTER URL HOST RELEASE STATE OPEN WEIGHTS", [msgspec.structs.astuple(it) for it in fleet.routers]
    )
    heading = "WORKER ROLE HOST RELEASE STATE RANKS RUNNING QUEUED BACKLOG KV WEIGHTS"
    workers = _table(heading, list(map(_row, fleet.workers))) if fleet.workers else "No worker has joined."
    adapters = [_table("ADAPTER CONTENT", sorted(fleet.adapters.items()))] if fleet.adapters else []
    return "\n\n".join([title, routers, workers, *adapters])


def _row(it: Worker) -> tuple[Any, ...]:
    share = f"{it.pages_in_use / it.pages_total:.0%}" if it.pages_total else ""
    load = it.running, it.queued, it.backlog, share
    return it.id, it.role, it.host, it.release, it.state, it.ranks, *load, it.weight_version


def _table(heading: str, rows: list[tuple[Any, ...]]) -> str:
    lines = [heading.split(), *([str(cell) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
