"""How long the default fleet takes to be ready, and what it costs while idle.

python -m benchmarks.footprint
"""

import argparse
import time

import httpx
import psutil

from benchmarks.servers import baton, serving

IDLE_SECONDS = 10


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, flags = parser.parse_known_args()
    for _ in range(3):
        with serving(baton(options.model_path, *flags)) as server:
            print(f"ready in {server.seconds_to_ready:.1f} s")
    with serving(baton(options.model_path, *flags)) as server:
        httpx.post(f"{server.url}/generate", json={"input_ids": [9] * 200}, timeout=600).raise_for_status()
        print(f"idle: {idle_shares(server.pid)[0]:.2%} of a core")
        print(f"memory: {sum(process.memory_full_info().pss for process in processes_of(server.pid)) / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
