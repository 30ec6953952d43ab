"""How long the default fleet takes to be ready, what it costs while idle, and its memory against the weights' size.

python -m benchmarks.footprint --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct

Other flags go to `baton serve`. Memory is the proportional set size of all its processes, so a shared page counts once.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from benchmarks.servers import Server, baton, serving
from engine.families.config import load_config
from engine.weights.files import model_folder, weight_files

IDLE_SECONDS = 10
GB = 1e9
PAGE_SIZE = 16
PROMPT_TOKENS = 513  # a full step of the default size, so that every activation buffer is touched


def processes_of(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def idle_shares(*pids: int) -> list[float]:
    """Of one core, for each process together with its descendants."""

    def cpu_seconds() -> list[float]:
        return [sum(sum(process.cpu_times()[:2]) for process in processes_of(pid)) for pid in pids]

    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    return [(end - start) / IDLE_SECONDS for start, end in zip(before, cpu_seconds(), strict=True)]


def fleet_memory() -> int:
    """Bytes, of every process that this one has started."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def kv_bytes_per_token(model: str) -> int:
    config = load_config(model_folder(model))
    return 2 * config.layers * config.kv_width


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


def post(server: Server, path: str, **body: object) -> None:
    httpx.post(server.url + path, json=body, timeout=600, trust_env=False).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--launches", type=int, default=3, help="how many to time")
    options, flags = parser.parse_known_args()
    command, seconds = baton(options.model_path, *flags), []
    for _ in range(options.launches):
        with serving(command) as server:
            seconds.append(server.seconds_to_ready)
    if seconds:
        print(f"ready in {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")

    weights = sum(path.stat().st_size for path in weight_files(model_folder(options.model_path)))
    limit = 1.2 * weights + GB
    print(f"weights: {weights / GB:.2f} GB, so the limit is {limit / GB:.2f} GB")

    def report(moment: str, memory: int) -> None:
        print(f"{moment}: {memory / GB:.2f} GB, {memory / limit:.0%} of the limit")

    with ExitStack() as cleanup:
        with sampled_memory(every=0.05) as samples:
            server = cleanup.enter_context(serving(command))
        report("peak while loading", max(samples))
        report("ready", fleet_memory())
        post(server, "/generate", input_ids=[9] * PROMPT_TOKENS, sampling_params={"max_new_tokens": 4, "n": 16})
        pages = sum(
            each["pages_cached"] for each in httpx.get(f"{server.url}/server_info", trust_env=False).json()["workers"]
        )
        kv = pages * PAGE_SIZE * kv_bytes_per_token(options.model_path)
        report(f"after 16 replies, without {kv / GB:.2f} GB of KV", fleet_memory() - kv)
        print(f"idle: {idle_shares(server.pid)[0]:.2%} of a core")
        post(server, "/generate", text="Count:", sampling_params={"max_new_tokens": 4, "regex": "[0-9]+"})
        report("with the grammar compiler running too", fleet_memory() - kv)


if __name__ == "__main__":
    main()
