"""The input of a batch: a request on each line."""

import codecs
import io
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash

from baton.batch.line import BadLine, custom_id_of, decoded
from engine.errors import LaunchError
from server.limits import MAX_BODY_BYTES

_START_OF_A_DOCUMENT = re.compile(rb"\{$|\[\s*(\{|$)")  # an object on several lines, or a list of objects


class InputFile:
    """Its lines are copied to a nameless file, so it may be a pipe, and may change while the job runs."""

    def __init__(self, path: Path) -> None:
        """Raises LaunchError."""
        self.count, digest, first_problem = 0, xxhash.xxh3_64(), ""
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self._ids = sqlite3.connect("")  # a nameless file too, since a set would grow with the job
        try:
            self._ids.execute("create table ids (id blob primary key, first integer) without rowid")
            for line in _lines(path):
                if not self.count and _START_OF_A_DOCUMENT.match(line):
                    advice = "`jq -c .` puts each object on one line, and `jq -c '.[]'` each of a list"
                    raise LaunchError(f"{path} is not JSON Lines; {advice}")
                try:
                    line = msgspec.json.encode(request := decoded(line))  # so its layout changes no digest
                    entry = _key(custom_id_of(request)), self.count
                    self._ids.execute("insert or ignore into ids values (?, ?)", entry)
                except BadLine as error:
                    first_problem = first_problem or str(error)
                digest.update(line := line + b"\n")
                self._copy.write(line)
                self.count += 1
            self._copy.flush()
        except OSError as error:
            what = f"read {path}" if error.filename else f"copy {path} to {tempfile.gettempdir()}"
            raise LaunchError(f"cannot {what}: {error.strerror}") from None
        except sqlite3.OperationalError as error:
            raise LaunchError(f"cannot keep the ids of {path} in a temporary file: {error}") from None
        except UnicodeError:
            raise LaunchError(f"{path} is not whole UTF-16; save the file as UTF-8") from None
        if self.count and not self._ids.total_changes:  # not worth a launch, or an output that is then in the way
            raise LaunchError(f"no line of {path} is a request. In the first, {first_problem}")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[bytes]:
        self._copy.seek(0)
        return (line[:-1] for line in self._copy)

    def earlier_with(self, custom_id: str | int, index: int) -> int | None:
        """The index of a line before this one that has it."""
        found = self._ids.execute("select first from ids where id = ? and first < ?", (_key(custom_id), index))
        return next((first for (first,) in found), None)

    def close(self) -> None:
        self._copy.close()
        self._ids.close()


def _key(custom_id: str | int) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.json.encode(custom_id))


def _lines(path: Path) -> Iterator[bytes]:
    """Those that are not blank. One past the limit is cut short, and stays past it."""
    with path.open("rb") as file:
        is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes it
        text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8", "surrogateescape")
        while line := text.readline(MAX_BODY_BYTES + 2):
            rest, is_cut = line, len(line.removesuffix("\n")) > MAX_BODY_BYTES + 1
            while rest and not rest.endswith("\n"):
                rest = text.readline(MAX_BODY_BYTES)
            # Files that were joined have a BOM in the middle.
            if line := line if is_cut else line.removeprefix("\ufeff").strip():
                yield line.encode(errors="surrogateescape")
