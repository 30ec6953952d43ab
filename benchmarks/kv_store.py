"""What a KV store saves and what it costs. Other flags go to `baton serve`.

first-token  the time to a long prompt's first token: computed, and then from the store by a server that has restarted
decode       tokens/s with and without a store that takes every page, in alternating rounds

python -m benchmarks.kv_store first-token --model HuggingFaceTB/SmolLM2-1.7B-Instruct
python -m benchmarks.kv_store decode
"""

import asyncio
import os
import random
import secrets
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median, stdev

from benchmarks.servers import Server, baton, launched, parser_for, serving, stream_all, wait_for
from engine.machine.files import opened

TOKENS = {1: 64, 16: 32}  # in each reply, by the number of streams
_WRITTEN = "baton_kv_store_written_bytes_total"


def first_token(command: list[str], tokens: int, folder: Path | None) -> None:
    body = {
        "input_ids": random.Random(0).choices(range(100, 250), k=tokens + 1),
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "cache_salt": secrets.token_hex(),
    }
    first: list[tuple[float, object]] = []

    def measure(server: Server, source: str) -> None:
        began = time.perf_counter()
        info = server.call("/generate", **body).json()["meta_info"]
        seconds = time.perf_counter() - began
        first.append((seconds, info["output_token_logprobs"]))
        if first[0][1] != first[-1][1]:
            raise SystemExit("the stored pages changed the reply")
        print(f"| {source} | {info['cached_tokens']} | {seconds:.2f} | {first[0][0] / seconds:.1f} |", flush=True)

    print("| Pages | Tokens reused | Seconds | Times sooner |\n|---|---|---|---|")
    with serving(command) as server:
        measure(server, "Computed")
        _wait_for_writes(server)
    with serving(command) as server:
        measure(server, "From the store, after a restart")
        for path in folder.rglob("*.page") if folder else ():
            with opened(path) as descriptor:
                os.fsync(descriptor)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if folder:
            server.call("/flush_cache")
            measure(server, "From the store, with its files out of the page cache")


def _wait_for_writes(server: Server) -> None:
    def has_settled() -> bool:
        before = server.counter(_WRITTEN)
        time.sleep(1)
        return server.counter(_WRITTEN) == before > 0

    wait_for(has_settled, "nothing was written to the store")


def decode(with_store: list[str], without: list[str], rounds: int) -> None:
    with ExitStack() as stack:
        starting = [stack.enter_context(launched(command)) for command in (with_store, without)]
        stored, plain = (ready() for ready in starting)
        print("| Streams | Tokens/s with a store | without | Slower by (± standard error) | MB written |")
        print("|---|---|---|---|---|")
        for streams in TOKENS:
            speeds: dict[Server, list[float]] = {stored: [], plain: []}
            written = stored.counter(_WRITTEN)
            for number in range(rounds + 1):
                for server in (stored, plain)[:: 1 if number % 2 else -1]:
                    speeds[server].append(_speed(server, streams))
            on, off = (each[1:] for each in speeds.values())  # the first warms up
            losses = [100 * (1 - mine / theirs) for mine, theirs in zip(on, off, strict=True)]
            loss = f"{mean(losses):.1f}% ± {stdev(losses) / rounds**0.5:.1f}"
            megabytes = (stored.counter(_WRITTEN) - written) / 1e6
            print(f"| {streams} | {median(on):.1f} | {median(off):.1f} | {loss} | {megabytes:.0f} |", flush=True)


def _speed(server: Server, streams: int) -> float:
    """Each stream is timed from its first token. It has its own salt, so none of its pages is in the store yet."""
    fixed = {"prompt": "Once upon a time", "temperature": 0, "max_tokens": TOKENS[streams] + 1, "ignore_eos": True}
    bodies = [fixed | {"cache_salt": secrets.token_hex()} for _ in range(streams)]
    runs = asyncio.run(stream_all(f"{server.url}/v1/completions", bodies))
    return sum((each.tokens - 1) / (each.last - each.first) for each in runs)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("what", choices=["first-token", "decode"])
    parser.add_argument("--kv-store", help="Default: a temporary folder")
    parser.add_argument("--tokens", type=int, default=4000, help="in the stored prefix")
    parser.add_argument("--rounds", type=int, default=16)
    options, flags = parser.parse_known_args()
    if options.rounds < 2 or options.tokens < 1:
        parser.error("--rounds must be at least 2, and --tokens at least 1")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory
        pool = ["--max-total-tokens", str(options.tokens + 1024)]
        without = baton(options.model_path, *pool, *flags)
        with_store = [*without, "--kv-store", options.kv_store or Path(folder).as_uri()]
        if options.what == "decode":
            decode(with_store, without, options.rounds)
        else:
            first_token(with_store, options.tokens, None if options.kv_store else Path(folder))


if __name__ == "__main__":
    main()
