"""Runs the kernels on host memory under TRITON_INTERPRET=1, for tests. It is far slower than the reference device."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from engine.device.cuda.runtime import KernelLaunch, Launch, Runtime
from engine.device.interface import Peers
from engine.device.memory import lazy_zeros
from engine.device.reference.stream import ThreadStream
from engine.machine.memory import MemoryTag

_ITS_CAST, _ITS_BINARY = interpreter.interpreter_builder.cast_impl, interpreter.interpreter_builder.binary_op
_ITS_PATCH, _ITS_TENSOR_PATCH = interpreter._patch_lang, interpreter._patch_lang_tensor


class Interpreter(Runtime):
    name = "interpreter"
    capability = 90
    processors = 4  # so that small matrices get the tiles of large ones
    shared_memory = 96 << 10
    can_release = True
    _turn = threading.Lock()  # the interpreter keeps its state in globals

    def __init__(self) -> None:
        builder = interpreter.interpreter_builder
        builder.create_dot, builder.cast_impl, builder.binary_op = _ordered_dot, _cast, _binary
        interpreter._patch_lang, interpreter._patch_lang_tensor = _patch_once, _patch_tensor
        builder.options = replace(builder.options, sanitize_overflow=False)  # slow, and only debug mode reports it
        self.kernels = {}
        self._releasable: list[tuple[MemoryTag, Tensor]] = []
        self.streams = self._threads = ThreadStream(), ThreadStream(), ThreadStream()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def releasable(self, tag: MemoryTag, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self._releasable.append((tag, tensor := self.zeros(shape, dtype)))
        return tensor

    def release(self, tag: MemoryTag) -> None:
        for tensor in (tensor for its_tag, tensor in self._releasable if its_tag == tag):
            tensor.zero_()  # as a GPU's will be

    def fill(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def load(self, launches: Sequence[Launch]) -> None:
        pass

    def run(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._threads[0].call(partial(self.interpret, launch) if isinstance(launch, KernelLaunch) else launch)

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        return partial(self.run, launches)

    def connect(self, store: Any, rank: int, ranks: int) -> None:
        self._ranks = ranks

    def all_gather(self, peers: Peers, shares: Tensor) -> None:
        peers.all_gather(list(shares))

    def all_reduce(self, peers: Peers, x: Tensor) -> None:
        self.all_gather(peers, shares := x.repeat(self._ranks, 1))
        x.copy_(shares.sum(0))

    def progress(self) -> int:
        return sum(stream.finished for stream in self._threads)

    def close(self) -> None:
        for stream in self._threads:
            stream.close()

    def interpret(self, launch: Callable[[], object]) -> None:
        with self._turn, warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # numpy's, about infinities
            launch()


def _widened(handle: Any) -> np.ndarray:
    """As float32. The interpreter holds a bfloat16 as the integer with its bits."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32, order="C") << 16).view(np.float32)
    return handle.data.astype(np.float32, order="C")


def _cast(source: Any, target: Any) -> Any:
    """A GPU rounds to the nearest bfloat16. The interpreter's own conversion cuts bits off."""
    if target.scalar == tl.bfloat16:
        rounded = torch.from_numpy(_widened(source)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = interpreter.TensorHandle(_widened(source), tl.float32)
    return _ITS_CAST(source, target)


def _binary(left: Any, right: Any, operation: Any) -> Any:
    assert left.dtype.scalar != tl.bfloat16, "the interpreter would compute with the bits as integers"
    result = _ITS_BINARY(left, right, operation)
    # It gives a comparison the type of its operands, and then cannot broadcast one.
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


@cache
def _patch_once(function: Any) -> Any:
    """The interpreter would patch all of `tl` at every call of a function, and undo it after every launch."""
    _ITS_PATCH(function)
    return interpreter._LangPatchScope()


def _patch_tensor(tensor: Any, scope: Any) -> None:
    """Triton 3.6 turns a loop's bound into an int in a way that numpy 2.4 refuses."""
    _ITS_TENSOR_PATCH(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _ordered_dot(a: Any, b: Any, total: Any, *precision: object) -> Any:
    """Like a tensor core, it adds 16 products at a time, in order, and treats all rows and columns alike.

    The interpreter's own calls BLAS, which gives a row other bits in another place.
    """
    left, right, result = _widened(a), _widened(b), total.data
    for start in range(0, len(right), 16):
        result = result + np.einsum("ik,kj->ij", left[:, start : start + 16], right[start : start + 16])
    return interpreter.TensorHandle(result, total.dtype.scalar)
