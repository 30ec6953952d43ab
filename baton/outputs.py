"""The files that a command is asked to write."""

import os
from pathlib import Path

from baton.options import Given
from engine.errors import LaunchError
from engine.settings import flag_of


def check_outputs(given: Given, **outputs: str | None) -> None:
    """For before the work, which a wrong name would waste. `outputs` are by their settings' names."""
    inputs = [given.config, *(given.path(name) for name in ("cost_model", "trace") if given.values.get(name))]
    taken = {each.expanduser().resolve() for each in inputs if each}
    with given.blaming():
        for flag, name in ((flag_of(key), name) for key, name in outputs.items() if name is not None):
            if (path := Path(name).expanduser().resolve()) in taken:
                raise LaunchError(f"{flag} would overwrite {name}, which this command also uses")
            is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
            if path.is_dir() or not path.parent.is_dir() or not is_writable:
                raise LaunchError(f"{flag} must be a file that can be written, in a folder that exists; got {name}")
            taken.add(path)


def write_text(path: str, text: str) -> None:
    try:
        Path(path).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None
