"""The trace file: a JSON array of Chrome trace events, one on each line, that all the ranks of a host add to.

A write replaces whatever follows the last newline and ends with the closing bracket. So the file is whole between
writes, and the next write mends one that was cut short.
"""

import fcntl
import json
import logging
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.errors import LaunchError
from engine.machine.files import opened

log = logging.getLogger(__name__)

VERSION = 1  #: A `--profile` trace (`args.version` of the first event)
_MARK = b'[{"ph":"M","pid":0,"name":"baton_trace",'
_LONGEST_LINE = 1024


class TraceFile:
    def __init__(self, path: str, most_bytes: int, names: str) -> None:
        """`names` is the lines that name this rank's tracks. They go once into each file that it finds at `path`."""
        self._path, self._most_bytes, self._names = path, most_bytes, names
        self._header = b""
        self._problem = ""

    def add(self, lines: Iterable[str]) -> bool:
        """Each line starts with a comma. False, with nothing read from them, while another rank is writing."""
        try:
            with _opened(self._path) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._add(file, lines)
            self._problem = ""
        except BlockingIOError:
            return False
        except OSError as error:  # serving matters more than its trace
            if self._problem != (problem := error.strerror or str(error)):
                log.warning("no longer tracing to %s: %s", self._path, problem)
            self._problem = problem
        return True

    def _add(self, file: int, lines: Iterable[str]) -> None:
        header, size = _header_of(file), os.fstat(file).st_size
        if size > self._most_bytes - _LONGEST_LINE:
            raise OSError("it has reached --profile-megabytes; move it away to start another")
        tail = os.pread(file, _LONGEST_LINE, max(0, size - _LONGEST_LINE))
        end = size - len(tail.rpartition(b"\n")[2])
        data = ((self._names if header != self._header else "") + "".join(lines)).encode()
        data = data[: data.rfind(b"\n", 0, self._most_bytes - end - 1) + 1] + b"]"
        if os.pwrite(file, data, end) < len(data):
            os.pwrite(file, b"]", end)
            os.ftruncate(file, end + 1)
            raise OSError("there is no room for it")
        if end + len(data) < size:
            os.ftruncate(file, end + len(data))
        self._header = header


def prepare_trace(path: str, afresh: bool) -> None:
    """Raises LaunchError unless ranks can write here. `afresh` empties an earlier trace, and never any other file."""
    try:
        with _opened(path) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            _header_of(file)
            if afresh:
                os.ftruncate(file, 0)
                _header_of(file)
    except OSError as error:
        raise LaunchError(f"--profile cannot write to {path}: {error.strerror or error}") from None


@contextmanager
def _opened(path: str) -> Iterator[int]:
    with opened(os.path.expanduser(path), os.O_RDWR | os.O_CREAT, mode=0o666) as file:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError("it is not a regular file")
        yield file


def _header_of(file: int) -> bytes:
    """The first line, which differs for each trace. An empty file gets one."""
    if not os.fstat(file).st_size:
        os.pwrite(file, _MARK + b'"args":{"version":%d,"began":%d}}\n]' % (VERSION, time.time_ns()), 0)
    header = os.pread(file, _LONGEST_LINE, 0).partition(b"\n")[0]
    try:
        version = json.loads(header[1:])["args"]["version"] if header.startswith(_MARK) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if version is None:
        raise OSError("it holds something other than a trace; name another file")
    if version != VERSION:
        raise OSError(f"it holds a trace of version {version}, and this release writes version {VERSION}")
    return header
