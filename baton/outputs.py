"""The files that a command is asked to write."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from engine.errors import LaunchError


def check_outputs(outputs: Mapping[str, Path], inputs: Iterable[Path]) -> None:
    """For before the work, which a wrong name would waste. `outputs` are by their flags."""
    taken = {each.expanduser().resolve() for each in inputs}
    for flag, name in outputs.items():
        if (path := name.expanduser().resolve()) in taken:
            raise LaunchError(f"{flag} would overwrite {name}, which this command also uses")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LaunchError(f"{flag} must be a file that can be written, in a folder that exists; got {name}")
        taken.add(path)


def write_text(path: Path, text: str) -> None:
    try:
        path.expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None
