"""The output of a batch: a row for each request, in their order. It is also the job's only record of its progress.

A row begins with its id, which holds digests of the input and of the model, the job's terms, and its own number. So
the file says whose it is and how to go on, and all that a kill can leave behind is the beginning of a row.
"""

import fcntl
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from engine.errors import LaunchError
from engine.machine.files import try_lock

FORMAT_VERSION = 1  #: The output of `baton run-batch` (after `batch_req_` in each row's id)

_START = b'{"id":"batch_req_%d_' % FORMAT_VERSION
_ID = re.compile(re.escape(_START) + rb'([0-9a-f]{16})([0-9a-f]{16})_([1-9]\d*)_(0|\d{8})_(\d+)"')
_TORN_ID = re.compile(rb"[0-9a-f]{0,32}(_\d*){0,3}")
_ADVICE = "choose another --output-file, or delete this one"


class Terms(NamedTuple):
    """What a job's first run happened to find, and later runs keep to."""

    context_length: int  # free memory may have limited it
    day: str  # the chat template's date, as 20250131, or "0" if it asks for none


class _Row(msgspec.Struct):
    error: dict[str, Any] | None


class OutputFile:
    def __init__(self, path: Path, input_digest: str) -> None:
        """Raises LaunchError. It changes nothing that is in the file until `begin`."""
        self.count = self.failures = 0
        self.first_failure = ""
        self._path, self._input, self._model = path, input_digest, ""
        self._terms: Terms | None = None
        self._is_new, self._whole_bytes = not path.exists(), 0
        if not (self._is_new or path.is_file()):
            raise LaunchError(f"--output-file must be a plain file, which a later run can go on from; got {path}")
        try:
            self._file = path.open("a+b", buffering=0)
            if not try_lock(self._file.fileno(), path, fcntl.LOCK_EX):
                raise LaunchError(f"another job is writing {path}")
            self._read()
        except OSError as error:
            raise LaunchError(f"cannot write {path}: {error.strerror}") from None

    def begin(self, model_digest: str, found: Terms) -> Terms:
        """Gives the terms of the rows that it has, or else those that this run has found."""
        if self._model not in ("", model_digest):
            what = "other weights, or another name, tokenizer, chat template, context length, device or release"
            raise LaunchError(f"{self._path} has the replies of {what}; {_ADVICE}")
        self._model, self._is_new = model_digest, False
        if os.fstat(self._file.fileno()).st_size > self._whole_bytes:
            self._file.truncate(self._whole_bytes)
        self._terms = self._terms or found
        return self._terms

    def name_of(self, index: int) -> str:
        assert self._terms
        return f"{FORMAT_VERSION}_{self._input}{self._model}_{self._terms.context_length}_{self._terms.day}_{index}"

    def row(self, index: int, fields: dict[str, Any]) -> bytes:
        return msgspec.json.encode({"id": f"batch_req_{self.name_of(index)}", **fields}) + b"\n"

    def append(self, row: bytes) -> None:
        try:
            rest = memoryview(row)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise LaunchError(
                f"cannot write {self._path}: {error.strerror}; the same command goes on from here"
            ) from None
        self._note(row)

    def close(self) -> None:
        """A launch that failed leaves no file."""
        with self._file:
            if self._is_new:
                self._path.unlink(missing_ok=True)
            else:
                os.fsync(self._file.fileno())

    def _read(self) -> None:
        with self._path.open("rb") as rows:
            while head := rows.readline(1 << 10):  # a stranger's line may be of any length
                if not (found := _ID.match(head)):
                    is_torn = not head.endswith(b"\n") and _TORN_ID.fullmatch(head[len(_START) :])
                    if is_torn and _START.startswith(head[: len(_START)]):
                        return
                    raise LaunchError(
                        f"line {self.count + 1} of {self._path} is not from run-batch of this release; {_ADVICE}"
                    )
                if found[1].decode() != self._input:
                    raise LaunchError(f"{self._path} has the replies to another input; {_ADVICE}")
                model, terms = found[2].decode(), Terms(int(found[3]), found[4].decode())
                if int(found[5]) != self.count or (self.count and (model, terms) != (self._model, self._terms)):
                    raise self._changed()
                self._model, self._terms = model, terms
                if not (row := head if head.endswith(b"\n") else head + rows.readline()).endswith(b"\n"):
                    return
                try:
                    self._note(row)
                except (msgspec.MsgspecError, ValueError):
                    raise self._changed() from None

    def _changed(self) -> LaunchError:
        return LaunchError(f"{self._path} was changed at line {self.count + 1}; delete the lines from there on")

    def _note(self, row: bytes) -> None:
        if error := msgspec.json.decode(row, type=_Row).error:
            self.failures += 1
            self.first_failure = self.first_failure or f"row {self.count + 1}: {error.get('message')}"
        self.count += 1
        self._whole_bytes += len(row)
