"""`baton health`: a container's health check. It imports little, since it runs every few seconds."""

from http.client import HTTPException
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import click

from baton.options.flags import read_flags
from disagg.workers.health import complaint
from engine.errors import LaunchError

_TIMEOUT_SECONDS = 5.0


def parse(arguments: list[str]) -> tuple[str | None, str | None]:
    url = click.Option(["--url"], help="A router's address.")
    folder = click.Option(["--health-dir"], help="The folder that a worker was given under this flag.")
    given = read_flags("health", arguments, [url, folder]).params
    if (given["url"] is None) == (given["health_dir"] is None):
        raise LaunchError("give either --url or --health-dir")
    return given["url"], given["health_dir"]


def run(arguments: list[str]) -> None:
    url, folder = parse(arguments)
    try:
        if url is not None:
            direct = build_opener(ProxyHandler({}))  # a proxy that is set for downloads cannot reach this host
            direct.open(url.rstrip("/") + "/health", timeout=_TIMEOUT_SECONDS).close()
        elif problem := complaint(Path(folder or "").expanduser()):
            raise LaunchError(problem)
    except (OSError, HTTPException, ValueError) as error:
        raise LaunchError(f"cannot confirm the health of {url or folder}: {error}") from None
    print("healthy")
