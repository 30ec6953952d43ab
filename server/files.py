"""Reads the text files that users give us, however their editor saved them, and writes those that they ask for."""

import codecs
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from engine.errors import LaunchError


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LaunchError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise LaunchError(f"{path} is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
