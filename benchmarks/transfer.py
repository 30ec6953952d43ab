"""How fast KV pages move between two workers on this host, through each back end, and that their bits are the same.

python -m benchmarks.transfer

The real senders, receivers and pools are in two processes. The prefill worker has the pages cached, so nothing is
computed while they are timed. Each arrival is compared with what the decode worker computed itself.
"""

import multiprocessing
import random
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch
import xxhash
import zmq

from benchmarks.random_model import LLAMA_8B, write_random_model
from benchmarks.rounds import header, row
from benchmarks.servers import parser_for
from disagg.sockets.folder import socket_folder
from disagg.sockets.transport import Sockets
from disagg.transfer.links import SocketLinks
from disagg.transfer.payloads import Payloads
from disagg.workers.backend import open_fabric
from engine.assemble import Engine, assemble
from engine.request import Request, SamplingParams
from engine.settings import Role, Settings

IPC, TCP, NIXL = "ZMQ, ipc", "ZMQ, encrypted TCP", "NIXL"
# A quarter of an 8B model's KV for each token, and next to no weights.
SHAPE = LLAMA_8B | {"num_hidden_layers": 8, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 256}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
_PATIENCE_SECONDS = 240
_POLL_SECONDS = 0.02


@dataclass
class Result:
    size: int = 0  # of one round
    seconds: list[float] = field(default_factory=list)
    is_exact: bool = True
    direct: float = 0.0  # the part that went from pool to pool

    @property
    def rates(self) -> list[float]:
        """GB/s."""
        return sorted(self.size / each / 1e9 for each in self.seconds)


def back_ends() -> list[str]:
    return [IPC, TCP, NIXL] if find_spec("nixl") else [IPC, TCP]


class _Rank:
    """An engine with links through every back end."""

    def __init__(self, settings: Settings, role: Role, folder: str, cleanup: ExitStack) -> None:
        self.engine: Engine = cleanup.enter_context(closing(assemble(settings)))
        self.links: dict[str, SocketLinks] = {}
        self._sockets = []
        for index, name in enumerate(back_ends()):
            own = settings.replace(
                disaggregation_mode=role,
                disaggregation_transfer_backend="nixl" if name == NIXL else "zmq",
                router="tcp://127.0.0.1:1" if name == TCP else f"ipc://{folder}/kv",  # never dialed
            )
            self._sockets.append(sockets := cleanup.enter_context(closing(Sockets(own.fleet, f"{role}-{index}"))))
            executor, vocab_size = self.engine.executor, self.engine.config.vocab_size
            fabric = open_fabric(own, executor, cleanup)
            self.links[name] = SocketLinks(
                own.fleet, sockets, sockets.listen(), self.engine.scheduler, executor, vocab_size, fabric=fabric
            )

    def turn(self, links: Sequence[SocketLinks]) -> None:
        for each in links:
            each.receive(time.monotonic())
        is_busy = self.engine.loop.step()
        for each in links:
            each.advance(time.monotonic(), between_steps=True)
        if not is_busy and (self.engine.scheduler.cache.transfers or (links and links[0].role == "prefill")):
            zmq.select([socket for each in self._sockets for socket in each.open], [], [], _POLL_SECONDS)


def _serve(settings: Settings, folder: str, parent: Connection) -> None:
    with ExitStack() as cleanup:
        rank = _Rank(settings, "prefill", folder, cleanup)
        parent.send({name: links.endpoint for name, links in rank.links.items()})
        while not parent.poll():
            rank.turn(list(rank.links.values()))


@contextmanager
def _prefill_worker(settings: Settings, folder: str) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(settings, folder, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(10)
        process.kill()


def _fill(rank: _Rank, prompts: list[list[int]], links: Sequence[SocketLinks]) -> tuple[float, bytes]:
    """The seconds until an empty pool has the prompts' pages, and a digest of those."""
    scheduler, executor = rank.engine.scheduler, rank.engine.executor
    scheduler.cache.forget()
    for memory in (executor.space.kv, executor.space.rolling):  # or an earlier round's pages could pass for these
        memory.pages.zero_()
    if executor.space.kv.pages.is_cuda:
        torch.cuda.synchronize()
    began = time.monotonic()
    seqs = [
        scheduler.add(Request(str(index), prompt, len(prompt), SamplingParams(0), index), keep_pages=True)
        for index, prompt in enumerate(prompts)
    ]
    while not all(seq.table and seq.table.sealed == seq.table.shared for seq in seqs):
        assert time.monotonic() - began < _PATIENCE_SECONDS, "the pages do not come"
        rank.turn(links)
    executor.settle_pages()
    seconds, digest, payloads = time.monotonic() - began, xxhash.xxh3_128(), Payloads(scheduler.cache, executor)
    for table in list(scheduler.running):
        digest.update(payloads.read(table, [range(table.shared)], table.shared)[0])
        scheduler.abort(table.seq.request.id)
    return seconds, digest.digest()


def measure(settings: Settings, prompts: int, pages: int, rounds: int) -> dict[str, Result]:
    """For so many prompts of so many pages at once. The back ends take turns, after a round that is not timed."""
    size, rng = settings.cache.page_size, random.Random(0)
    tokens = [[index, *rng.choices(range(256), k=pages * size)] for index in range(prompts)]
    settings = settings.replace(
        cluster_key=secrets.token_hex(16),
        local_prefill_tokens=0,
        worker_timeout=_PATIENCE_SECONDS,
        context_length=(pages + 1) * size,
        max_total_tokens=2 * prompts * (pages + 2) * size,
        max_running_requests=2 * prompts,
        workers_per_host=2,
    )
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(socket_folder())
        prefill = cleanup.enter_context(_prefill_worker(settings, folder))
        rank = _Rank(settings, "decode", folder, cleanup)
        _, expected = _fill(rank, tokens, [])
        assert prefill.poll(_PATIENCE_SECONDS), "the prefill worker does not start"
        endpoints, results = prefill.recv(), {name: Result() for name in rank.links}
        computed = rank.engine.scheduler.counters["prefill_tokens"]
        for round in range(1 + rounds):
            for name, links in rank.links.items():
                links.follow({endpoints[name]: 0}, time.monotonic())
                seconds, digest = _fill(rank, tokens, [links])
                result, moved = results[name], links.counters["kv_transfer_bytes"]
                result.seconds += [seconds] if round else []
                result.is_exact &= digest == expected
                result.size, result.direct = moved // (1 + round), links.counters["kv_direct_bytes"] / max(1, moved)
        assert rank.engine.scheduler.counters["prefill_tokens"] == computed, "some pages were computed, not moved"
    return results


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--pages", type=int, default=16, help="of each prompt, 512 KiB each")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), SHAPE)
        results = measure(Settings.of(model_path=folder), options.prompts, options.pages, options.rounds)
    header("Back end", "MB a round", "GB/s, median", "Range", "Pool to pool", "Same bits")
    for name, each in results.items():
        figures = f"{median(each.rates):.2f}", f"{each.rates[0]:.2f} to {each.rates[-1]:.2f}", f"{each.direct:.0%}"
        row(name, f"{each.size / 1e6:.0f}", *figures, "yes" if each.is_exact else "NO")
    if NIXL not in results:
        print("NIXL was not measured: the nixl package is not installed.")
    raise SystemExit(not all(each.is_exact for each in results.values()))


if __name__ == "__main__":
    main()
