"""The input of a batch: a request on each line."""

import codecs
import io
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash

from engine.errors import LaunchError
from server.limits import MAX_BODY_BYTES


class InputFile:
    """Its lines are copied to a nameless file, so it may be a pipe, and may change while the job runs."""

    def __init__(self, path: Path) -> None:
        """Raises LaunchError."""
        self.count, digest = 0, xxhash.xxh3_64()
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            for line in _lines(path):
                digest.update(line := _without_layout(line) + b"\n")
                self._copy.write(line)
                self.count += 1
            self._copy.flush()
        except OSError as error:
            what = f"read {path}" if error.filename else f"copy {path} to {tempfile.gettempdir()}"
            raise LaunchError(f"cannot {what}: {error.strerror}") from None
        except UnicodeError:
            raise LaunchError(f"{path} is not whole UTF-16; save the file as UTF-8") from None
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return iter(self._copy)

    def close(self) -> None:
        self._copy.close()


def _lines(path: Path) -> Iterator[bytes]:
    """Those that are not blank. One past the limit is cut short, and stays past it."""
    with path.open("rb") as file:
        is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes it
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", "surrogateescape")
        while line := text.readline(MAX_BODY_BYTES + 2):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_BODY_BYTES)
            if line := line.removeprefix("\ufeff").strip():  # files that were joined have a BOM in the middle
                yield line.encode(errors="surrogateescape")


def _without_layout(line: bytes) -> bytes:
    try:
        return msgspec.json.encode(msgspec.json.decode(line)) if len(line) <= MAX_BODY_BYTES else line
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return line
