"""Reads the text files that users give us, however their editor saved them."""

import codecs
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
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
