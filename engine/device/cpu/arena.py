"""Memory for packed matrices: one copy of each for all the workers on a host, on huge pages where it can be."""

import ctypes
import logging
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from engine.machine.shared_files import SharedFiles

log = logging.getLogger(__name__)

_HUGE_PAGE = 2 << 20
_STRETCH = 4 * _HUGE_PAGE  # not worth dividing among threads
_PRIVATE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25  # Python lacks them

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

Tasks = Sequence[Callable[[], object]]


class Arena:
    """A matrix keeps its addresses for life, so graphs stay valid. What is mapped there changes with the weights."""

    def __init__(self, files: SharedFiles | None, threads: int) -> None:
        """Without `files`, every matrix is private."""
        self.files, self._threads = files, threads
        self._shared: dict[int, tuple[Tensor, str]] = {}  # by address
        self._places: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # private ones too
        self._has_warned = False
        if files:
            files.sweep()

    def put(self, place: Tensor, digest: Callable[[], str], writers: Tasks) -> None:
        """Make `place`, from `reserve`, hold what `writers` write over zeros. `digest` covers all that they read."""
        self._release(place)
        self._places[place.data_ptr()] = place
        if self.files:
            try:
                self._share(self.files, place, digest, writers)
                return
            except OSError as error:
                if not self._has_warned:
                    log.warning("cannot share weights in %s (%s), so keeping a private copy", self.files.folder, error)
                self._has_warned = True
                self._release(place)
        self._run(place, writers)

    def release(self) -> None:
        """Every matrix is zeros until it is put again. A shared one is freed when its last holder does this."""
        for place in list(self._places.values()):
            self._release(place)

    def close(self) -> None:
        for place, _ in list(self._shared.values()):
            self._release(place)

    def _share(self, files: SharedFiles, place: Tensor, digest: Callable[[], str], writers: Tasks) -> None:
        name = digest()
        with files.turn(name):
            if (descriptor := files.hold(name)) is None:
                with files.create(len(place)) as blank:
                    _map(place, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, blank)
                    stretches = range(0, len(place), _STRETCH)
                    self._run(place, [partial(_allocate, place, blank, start) for start in stretches])
                    self._run(place, writers)
                    if digest() != name:
                        raise OSError("the checkpoint changed while it was read")
                    descriptor = files.publish(name, blank)
            self._shared[place.data_ptr()] = place, name
        _map(place, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, descriptor)

    def _release(self, place: Tensor) -> None:
        """Leave private zeros there."""
        _map(place, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE)
        _libc.madvise(place.data_ptr(), len(place), mmap.MADV_HUGEPAGE)
        if self.files and (shared := self._shared.pop(place.data_ptr(), None)):
            self.files.release(shared[1])

    def _run(self, place: Tensor, tasks: Tasks) -> None:
        with ThreadPoolExecutor(self._threads) as pool:
            list((pool.map if len(place) > _STRETCH else map)(lambda task: task(), tasks))


def reserve(size: int) -> Tensor:
    """Addresses for a matrix's bytes, which are free again when the tensor is."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 1
    whole = torch.frombuffer(mmap.mmap(-1, size + alignment, flags=_PRIVATE), dtype=torch.uint8)
    return whole[-whole.data_ptr() % alignment :][:size]


def _map(place: Tensor, protection: int, flags: int, descriptor: int = -1) -> None:
    address = place.data_ptr()
    if _libc.mmap(address, len(place), protection, flags | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _allocate(place: Tensor, descriptor: int, start: int) -> None:
    """Take a stretch of a mapped file's memory now, when a lack of room is an error. At a write it would be SIGBUS."""
    size = min(_STRETCH, len(place) - start)
    # By default, shared memory gets huge pages only by collapse, which needs a page in each and copies those it finds.
    for offset in range(start, start + size, _HUGE_PAGE):
        os.posix_fallocate(descriptor, offset, 1)
    _libc.madvise(place.data_ptr() + start, size, _MADV_COLLAPSE)  # before Linux 6.1 it fails, and pages stay small
    os.posix_fallocate(descriptor, start, size)
    _libc.madvise(place.data_ptr() + start, size, _MADV_POPULATE_WRITE)  # far cheaper than a fault for each page
