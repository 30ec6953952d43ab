"""`baton health`: a container's health check. It imports little, since it runs every few seconds."""

import argparse
from http.client import HTTPException
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from baton.usage import description_of, first_word
from disagg.workers.health import complaint
from engine.errors import LaunchError

_TIMEOUT_SECONDS = 5.0


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="baton health",
        description=description_of("health"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--url", help="A router's address.")
    target.add_argument("--health-dir", help="The folder that a worker was given under this flag.")
    given, unknown = parser.parse_known_args(arguments)
    if unknown:  # `parse_args` would quote their values
        parser.error(f"unrecognized argument {first_word(unknown[0])}")
    return given


def run(arguments: list[str]) -> None:
    given = parse(arguments)
    try:
        if given.url is not None:
            direct = build_opener(ProxyHandler({}))  # a proxy that is set for downloads cannot reach this host
            direct.open(given.url.rstrip("/") + "/health", timeout=_TIMEOUT_SECONDS).close()
        elif problem := complaint(Path(given.health_dir).expanduser()):
            raise LaunchError(problem)
    except (OSError, HTTPException, ValueError) as error:
        raise LaunchError(f"cannot confirm the health of {given.url or given.health_dir}: {error}") from None
    print("healthy")
