"""How long streams stand still when their worker is killed, and when the weights are updated.

python -m benchmarks.recovery
"""

import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.rounds import header, row
from benchmarks.servers import Server, baton, parser_for, serving, wait_for
from benchmarks.soak.checkpoints import write_trained_model
from engine.weights.files import model_folder

STREAMS = 4  # running during an update


@contextmanager
def fleet(model: str, *flags: str) -> Iterator[tuple[Server, httpx.Client]]:
    with (
        serving(baton(model, "--incremental-streaming-output", *flags)) as server,
        httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http,
    ):
        yield server, http


@contextmanager
def running_stream(http: httpx.Client, seed: int) -> Iterator[Iterator[dict[str, Any]]]:
    """The `meta_info` of a stream of 32 tokens in, from its 32nd token out."""
    sampling = {"max_new_tokens": 2000, "ignore_eos": True, "sampling_seed": seed}
    body = {"input_ids": list(range(1000 + seed, 1032 + seed)), "sampling_params": sampling, "stream": True}
    with http.stream("POST", "/generate", json=body) as response:
        infos = (json.loads(line[6:])["meta_info"] for line in response.iter_lines() if line.startswith("data: {"))
        next(info for info in infos if info["completion_tokens"] >= 32)
        yield infos


def failover(server: Server, http: httpx.Client, seed: int) -> float:
    wait_for(lambda: len(server.workers(role="decode", state="ready")) == 2, "a worker was not restarted")
    with running_stream(http, seed) as infos:
        (pid,) = (each["pid"] for each in server.workers(role="decode", state="ready") if each["running"])
        os.kill(pid, signal.SIGKILL)
        killed = time.perf_counter()
        next(info for info in infos if info["num_failovers"])
        return time.perf_counter() - killed


def update(http: httpx.Client, folder: Path, seed: int, mode: str) -> tuple[float, float]:
    """Seconds for the three calls, and until every stream has a token from the new weights."""
    with ExitStack() as stack:
        streams = [stack.enter_context(running_stream(http, STREAMS * seed + each)) for each in range(STREAMS)]
        began, version = time.perf_counter(), f"v{seed}"
        http.post("/pause_generation", json={"mode": mode}).raise_for_status()
        http.post(
            "/update_weights_from_disk", json={"model_path": str(folder), "weight_version": version}
        ).raise_for_status()
        http.post("/continue_generation").raise_for_status()
        returned = time.perf_counter()
        for infos in streams:
            next(info for info in infos if info["weight_version"] == version)
        return returned - began, time.perf_counter() - began


def show(what: str, seconds: list[float]) -> None:
    row(what, f"{median(seconds):.2f}", f"{max(seconds):.2f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    header("Seconds", "Median", "Worst")
    with fleet(options.model_path, "--decode-workers", "2") as (server, http):
        show("From SIGKILL to the next token", [failover(server, http, seed) for seed in range(options.rounds)])
    with tempfile.TemporaryDirectory() as scratch, fleet(options.model_path) as (_, http):
        source = model_folder(options.model_path)
        folders = [write_trained_model(Path(scratch), source), source]
        for index, mode in enumerate(("retract", "in_place")):
            seeds = range(index * options.rounds, (index + 1) * options.rounds)
            calls, tokens = zip(*(update(http, folders[seed % 2], seed, mode) for seed in seeds), strict=True)
            show(f"Pause with {mode}, update from disk and continue", list(calls))
            show("The same, until every stream has a new token", list(tokens))


if __name__ == "__main__":
    main()
