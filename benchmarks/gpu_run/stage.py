"""One stage, in its own process. A stage is a module of this package with a function `run(stage)`."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.gpu_run.report import write


class Stage:
    """It saves each result as it comes, so a stage that runs out of time keeps what it has found."""

    def __init__(self, work: Path, result: Path) -> None:
        self.work, self._result = work, result  # stages share the folder
        self.rehearses = os.environ.get("TRITON_INTERPRET") == "1"
        self.checks: list[dict[str, Any]] = []
        self._tables: dict[str, list[dict[str, Any]]] = {}

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        """An error fails the check, and the stage goes on."""
        print(f"{time.strftime('%T')} {name}")
        began, error = time.monotonic(), None
        try:
            yield
        except Exception:
            print(error := traceback.format_exc())
        self.note(name, error, time.monotonic() - began)

    def note(self, name: str, error: str | None, seconds: float) -> None:
        self.checks.append({"name": name, "error": error, "seconds": round(seconds, 2)})
        self._save()

    def add(self, table: str, *rows: dict[str, Any]) -> None:
        self._tables.setdefault(table, []).extend(rows)
        self._save()

    def _save(self) -> None:
        write(self._result, {"checks": self.checks, "tables": self._tables})


def main(name: str, work: str, result: str) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # the log then shows where a stage hung
    stage = Stage(Path(work), Path(result))
    import_module(f"{__package__}.{name}").run(stage)
    sys.exit(not stage.checks or any(each["error"] for each in stage.checks))


if __name__ == "__main__":
    main(*sys.argv[1:])
