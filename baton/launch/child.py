"""A worker process as `baton serve` starts it. Its settings come in the environment, out of sight of `ps`."""

import os
import shutil
import sys
import traceback

from baton.console import start_logging
from baton.options.variables import from_environment
from disagg.lifeline import LAST_WORDS_BYTES, Parent
from engine.errors import LaunchError
from engine.settings import Settings


def main(name: str, link_descriptor: str, folder: str) -> int:
    launcher = Parent(link_descriptor, lambda: shutil.rmtree(folder, ignore_errors=True))
    try:
        from disagg.workers.processes import run_worker

        settings = Settings.of(**from_environment(os.environ))
        start_logging(settings.observability.log_level, f"{name}[{os.getpid()}]")
        run_worker(settings)
    except LaunchError as error:
        report = str(error)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0][:1000]
        report = f"{summary}\n{traceback.format_exc()[-LAST_WORDS_BYTES // 2 :]}"
    else:
        return 0
    launcher.say_last_words(report)
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
