"""`baton run-batch`: answers a file in OpenAI's batch format, with no server."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from baton.batch.input_file import InputFile
from baton.batch.output_file import OutputFile
from baton.console import Progress, say
from baton.launch.offline import SERVER_ONLY, offline_settings, run_offline
from baton.launch.signals import StopSignal
from baton.launch.workers import Launch
from baton.options import parse_options
from baton.options.option import SETTINGS, options_of
from engine.errors import LaunchError
from engine.settings import Settings, SettingsGroup, setting

if TYPE_CHECKING:
    from server.service import Service

_SHORT_FLAGS = {"-i": "--input-file", "-o": "--output-file"}


class Files(SettingsGroup):
    input_file: str = setting("", "Requests in OpenAI's batch format, one on each line. Also -i.")
    output_file: str = setting("", "Where their rows go. If it has some, only the rest are made. Also -o.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.input_file and self.output_file):
            raise LaunchError("name both files: -i IN.jsonl -o OUT.jsonl")


def parse(arguments: list[str], environment: Mapping[str, str] = os.environ) -> tuple[Files, Settings]:
    arguments = [_SHORT_FLAGS.get(each, each) for each in arguments]
    given = parse_options("run-batch", arguments, [*options_of(Files), *SETTINGS], environment, unlisted=SERVER_ONLY)
    return given.build(Files), offline_settings(given)


def run(arguments: list[str]) -> None:
    stop = StopSignal(early_code=130)
    files, settings = parse(arguments)
    source, target = Path(files.input_file).expanduser(), Path(files.output_file).expanduser()
    if source.exists() and target.exists() and source.samefile(target):
        raise LaunchError(f"--output-file would overwrite {source}, which is the input")
    with (
        closing(InputFile(source)) as lines,
        closing(OutputFile(target, lines.digest)) as rows,
        Progress(settings.model.model_path) as progress,
    ):

        async def job(service: "Service", launch: Launch) -> None:
            from baton.batch.job import run_job  # slow, so --help and mistakes do not wait for it

            await run_job(lines, rows, service, launch)

        run_offline(settings, stop, progress.show, job)
    if stop.received:
        say(f"Stopped with {rows.count} of {lines.count} rows in {target}; the same command goes on from there")
        raise KeyboardInterrupt
    if lines.count and rows.failures == lines.count:
        raise LaunchError(f"every row of {target} is an error, such as {rows.first_failure}")
    failures = f", {rows.failures} of them errors, such as {rows.first_failure}" if rows.failures else ""
    say(f"{target} has {rows.count} rows{failures}")
