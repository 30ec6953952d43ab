"""`baton health`: a container's health check. It imports little, since it runs every few seconds."""

from pathlib import Path

import click

from baton.cli.asking import ask
from baton.options.flags import read_flags
from disagg.workers.health import complaint
from engine.errors import LaunchError


def parse(arguments: list[str]) -> tuple[str | None, str | None, bool]:
    url = click.Option(["--url"], help="A router's address.")
    insecure = click.Option(
        ["--insecure"], is_flag=True, flag_value="true", help="Accept any certificate from an https:// address."
    )
    folder = click.Option(["--health-dir"], help="The folder that a worker was given under this flag.")
    given = read_flags("health", arguments, [url, insecure, folder]).params
    if (given["url"] is None) == (given["health_dir"] is None):
        raise LaunchError("give either --url or --health-dir")
    return given["url"], given["health_dir"], given["insecure"] == "true"


def run(arguments: list[str]) -> None:
    url, folder, is_insecure = parse(arguments)
    try:
        if url is not None:
            ask(url, "/health", verify=not is_insecure)
        elif problem := complaint(Path(folder or "").expanduser()):
            raise LaunchError(problem)
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot confirm the health of {folder}: {error}") from None
    print("healthy")
