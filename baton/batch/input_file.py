"""The input of a batch: a request on each line."""

import codecs
import io
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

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
        self._ids = sqlite3.connect("")  # a nameless file too, since a set would grow with the job
        try:
            self._ids.execute("create table ids (id blob primary key, first integer) without rowid")
            for line in _lines(path):
                line, request = _without_layout(line)
                digest.update(line := line + b"\n")
                self._copy.write(line)
                if isinstance(request, dict):
                    entry = _key(request.get("custom_id")), self.count
                    self._ids.execute("insert or ignore into ids values (?, ?)", entry)
                self.count += 1
            self._copy.flush()
        except OSError as error:
            what = f"read {path}" if error.filename else f"copy {path} to {tempfile.gettempdir()}"
            raise LaunchError(f"cannot {what}: {error.strerror}") from None
        except sqlite3.OperationalError as error:
            raise LaunchError(f"cannot keep the ids of {path} in a temporary file: {error}") from None
        except UnicodeError:
            raise LaunchError(f"{path} is not whole UTF-16; save the file as UTF-8") from None
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return iter(self._copy)

    def earlier_with(self, custom_id: Any, index: int) -> int | None:
        """The index of a line before this one that has it."""
        found = self._ids.execute("select first from ids where id = ? and first < ?", (_key(custom_id), index))
        return next((first for (first,) in found), None)

    def close(self) -> None:
        self._copy.close()
        self._ids.close()


def _key(custom_id: Any) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.json.encode(custom_id))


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


def _without_layout(line: bytes) -> tuple[bytes, Any]:
    """And what it holds, if it is JSON."""
    if len(line) <= MAX_BODY_BYTES:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return msgspec.json.encode(request := msgspec.json.decode(line)), request
    return line, None
