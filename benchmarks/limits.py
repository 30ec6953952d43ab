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
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from engine.machine.cores import usable_cores
from engine.parts.spec import ModelSpec

BUFFER_BYTES = 1 << 30  # far more than the caches hold
ROUNDS, TRIES = 10_000_000, 5


@dataclass(frozen=True)
class Machine:
    cores: int
    bytes_per_second: float
    operations_per_second: dict[str, float]  # fp32, and bf16 and int8 if it has dot products for them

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


@dataclass(frozen=True)
class Ceiling:
    """The least time that a model can take: for each pass, its reading or its arithmetic, whichever is longer.

    A pass reads each expert that any of its tokens takes, and tokens are assumed to take them at random.
    """

    machine: Machine
    model: ModelSpec
    weights: str  # bf16 or int8

    def prefill_seconds(self, prompts: int, length: int) -> float:
        return self._pass(prompts * length, prompts, prompts * length * (length + 1) / 2, 0)

    def decode_seconds(self, streams: int, length: int, steps: int) -> float:
        contexts = (streams * (length + 1 + step) for step in range(steps))
        return sum(self._pass(streams, streams, context, context) for context in contexts)

    def _pass(self, rows: int, sampled: int, attended: float, kv_read: int) -> float:
        model, peaks = self.model, self.machine.operations_per_second
        matrices = [each for part in model.parts for each in part.weights() if each.is_matrix]
        body = sum(each.numbers * each.use for each in matrices)
        touched = sum(each.numbers * (1 - (1 - each.use) ** rows) for each in matrices)
        per_pair = sum(part.cache.products for part in model.parts)
        head = model.hidden_size * model.vocab_size
        read = (touched + head) * (1 if self.weights == "int8" else 2) + 2 * kv_read * model.page_width
        floats = max(peaks["fp32"], peaks.get("bf16", 0))
        products = 2 * (rows * body + sampled * head) / max(floats, peaks.get(self.weights, 0))
        return max(read / self.machine.bytes_per_second, products + 2 * attended * per_pair / floats)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    print(measure_machine())
