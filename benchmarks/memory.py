"""What processes, weights and KV take, in bytes."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.servers import Server
from engine.families.config import load_config
from engine.settings import CacheSettings
from engine.weights.files import model_folder, weight_files


def weight_bytes(model: str) -> int:
    return sum(path.stat().st_size for path in weight_files(model_folder(model)))


def kv_bytes(model: str, tokens: int) -> int:
    return 2 * load_config(model_folder(model)).page_width * tokens


def cached_kv_bytes(server: Server, model: str) -> int:
    return kv_bytes(model, CacheSettings().page_size * sum(each["pages_cached"] for each in server.workers()))


def resident_bytes(pid: int, at_peak: bool = False) -> int:
    """0 for a process that has ended."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return sum(map(int, re.findall(rf"Vm{'HWM' if at_peak else 'RSS'}:\s+(\d+)", status))) << 10
    return 0


def fleet_memory() -> int:
    """Of every process that this one has started, with a shared page counted once."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextmanager
def sampled_memory(every: float) -> Iterator[list[int]]:
    samples: list[int] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(every):
            samples.append(fleet_memory())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
