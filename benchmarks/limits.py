"""This machine's memory bandwidth and peak arithmetic, and the speeds that they allow a model.

python -m benchmarks.limits
"""

import argparse
import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.formats import rounded_format
from engine.machine.cores import usable_cores
from engine.parts.spec import ModelSpec

METHOD = """\
Bandwidth is the best rate at which all cores read 1 GiB, and a peak the best rate of a loop of multiply-adds in
registers. A forward pass needs the longer of two times. One is to read its KV and each matrix that it uses, scales and
zero points included. The other is its arithmetic: products with int8 or int4 weights at the peak of 8-bit products
summed in 32 bits, and attention and all other products at the best floating-point peak. Sampling, norms, unpacking and
HTTP count as free. Caches count for nothing, and nor do the 16-bit partial sums that 4-bit codes allow on AVX2, so a
very small model or a 4-bit prefill could pass its limit.
"""

BUFFER_BYTES = 1 << 30  # far more than the caches hold
ROUNDS, TRIES = 10_000_000, 5


@dataclass(frozen=True)
class Machine:
    cores: int
    bytes_per_second: float
    operations_per_second: dict[str, float]  # fp32, and bf16 and int8 if it has instructions for them

    def __str__(self) -> str:
        peaks = ", ".join(f"{kind} {rate / 1e9:,.0f}" for kind, rate in self.operations_per_second.items())
        return f"{self.cores} cores: memory {self.bytes_per_second / 1e9:.1f} GB/s; GFLOP/s: {peaks}"


def measure_machine() -> Machine:
    """The best of several tries, on all cores at once."""
    library, cores = _compile(), usable_cores()
    parts = np.array_split(np.ones(BUFFER_BYTES, np.uint8), cores)
    with ThreadPoolExecutor(cores) as pool:

        def rate(calls: list[Callable[[], float]]) -> float:
            started = time.perf_counter()
            return sum(pool.map(lambda call: call(), calls)) / (time.perf_counter() - started)

        read = library.read_memory
        read.restype, read.argtypes = ctypes.c_double, [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
        bandwidth = max(
            rate([partial(read, part.ctypes.data + -part.ctypes.data % 64, part.size, runs, ahead) for part in parts])
            for runs, ahead, _ in product((1, 4, 8), (0, 2048), range(3))
        )
        peaks = {}
        for kind in ("fp32", "bf16", "int8"):
            if loop := getattr(library, kind, None):
                loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_long]
                peaks[kind] = max(rate([partial(loop, ROUNDS)] * cores) for _ in range(TRIES))
    return Machine(cores, bandwidth, peaks)


@cache
def _compile() -> ctypes.CDLL:
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC", str(source), "-o", library]
        try:
            subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"cannot compile {source}: {error}; name a C compiler in CC") from None
        return ctypes.CDLL(library)


class NumberBytes(NamedTuple):
    """What a weight takes on average, with its share of the scales."""

    body: float
    head: float


@dataclass(frozen=True)
class Ceiling:
    """The least time that a model can take: for each pass, its reading or its arithmetic, whichever is longer.

    A pass reads each expert that any of its tokens takes, and tokens are assumed to take them at random.
    """

    machine: Machine
    model: ModelSpec
    weights: str  # bf16, or a value of --quantization
    stored: NumberBytes | None = None  # if they are not stored as Baton stores them

    def prefill_seconds(self, prompts: int, length: int) -> float:
        return self._pass(prompts * length, prompts, prompts * length * (length + 1) / 2, 0)

    def decode_seconds(self, streams: int, length: int, steps: int) -> float:
        contexts = (streams * (length + 1 + step) for step in range(steps))
        return sum(self._pass(streams, streams, context, context) for context in contexts)

    def _pass(self, rows: int, sampled: int, attended: float, kv_read: int) -> float:
        model, peaks = self.model, self.machine.operations_per_second
        matrices = [each for part in model.parts for each in part.weights() if each.is_matrix]
        body = sum(each.numbers * each.use for each in matrices)
        touched = sum(
            each.numbers * (1 - (1 - each.use) ** rows) * self._number_bytes(each.inputs, each.is_sensitive).body
            for each in matrices
        )
        per_pair = sum(part.cache.products for part in model.parts)
        head = model.hidden_size * model.vocab_size
        read = touched + head * self._number_bytes(model.hidden_size, True).head + 2 * kv_read * model.page_width
        floats = max(peaks["fp32"], peaks.get("bf16", 0))
        integers = peaks.get("int8", 0) if self.weights.startswith("int") else 0
        products = 2 * (rows * body + sampled * head) / max(floats, integers)
        return max(read / self.machine.bytes_per_second, products + 2 * attended * per_pair / floats)

    def _number_bytes(self, inputs: int, is_sensitive: bool) -> NumberBytes:
        size = 2 if self.weights == "bf16" else rounded_format(self.weights, inputs, is_sensitive).number_bytes
        return self.stored or NumberBytes(size, size)


if __name__ == "__main__":
    formatter = argparse.RawDescriptionHelpFormatter
    argparse.ArgumentParser(description=__doc__, epilog=METHOD, formatter_class=formatter).parse_args()
    print(measure_machine())
