"""A worker without a model: the real `Worker` and sockets around the simulator's engine, paced by the real clock."""

import os
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from itertools import count
from random import Random

from baton.sim.device import Pass, Timing
from baton.sim.engine import SimulatedEngine
from baton.sim.layout import Layout
from baton.sim.models import BlankModel, HashingMatcher, Resolved
from disagg import wire
from disagg.clock import WatchClock
from disagg.sockets.transport import Sockets
from disagg.transfer.links import KvLinks
from disagg.weights.download import Download
from disagg.weights.store import WeightStore
from disagg.workers.adapters import AdapterShelf
from disagg.workers.idle import IdleSleeper
from disagg.workers.routers import Routers
from disagg.workers.worker import Worker
from engine.families.config import load_config
from engine.limits import Limits
from engine.loop import OnWait
from engine.request import Grammar, Token
from engine.schedule.plan import Masks, Outcome, Plan
from engine.settings import Settings
from engine.weights.files import model_folder, tokenizer_digest

CONTEXT_LENGTH, _PAGE_SIZE, _PAGES = 1 << 20, 1 << 10, 1 << 16
_VOCABULARY = 200  # ids that every tokenizer has
_POLL_SECONDS = 0.005


class MockWorker(Timing, IdleSleeper):
    def __init__(self, settings: Settings, step_seconds: float, quorum: int = 0) -> None:
        """It gives each running request one token a step, once it has had `quorum` requests at a time."""
        self.step_seconds = step_seconds
        self.echoes = 0  # further reports with each step, as the other ranks of a large fleet would send
        self._quorum, self._echoed, self._stepped, self._is_stopped = quorum, 0, time.monotonic(), False
        folder, name = model_folder(settings.model.model_path, weights=False), f"mock-{os.getpid()}-{id(self)}"
        super().__init__(sockets := Sockets(settings.fleet, name))
        self.routers = routers = Routers(sockets, WatchClock(), settings.fleet.worker_timeout)
        vocab_size, rows = load_config(folder).vocab_size, settings.schedule.max_running_requests
        layout = Layout((), settings.replace(disable_overlap_schedule=True))  # so a row is free as its request ends
        limits = Limits(CONTEXT_LENGTH, _PAGES, _PAGE_SIZE, rows, CONTEXT_LENGTH)
        engine = SimulatedEngine(layout, limits, _CountingModel(vocab_size), Random(), self)
        info = wire.RankInfo(name, os.getpid(), "null", 0, (os.getpid(),))
        hello = wire.Register(
            0, info, engine.identity, tokenizer_digest(folder), vocab_size, CONTEXT_LENGTH, wire.Stats()
        )
        store, timeout = WeightStore(settings.state.weights_dir), settings.fleet.worker_timeout
        download = partial(Download, store=store, send=routers.ask_for_weights, examine=lambda *_: "0", timeout=timeout)
        shelf = AdapterShelf(download, lambda id: None)
        self._worker = Worker(hello, engine, routers, KvLinks(), count().__next__, _compile, download, shelf)

    @property
    def messages(self) -> int:
        """To and from the routers, without the echoes."""
        return sum(each.commands + each.reports for each in self.routers.sessions) - self._echoed

    def run(self) -> None:
        with closing(self._sockets), suppress(InterruptedError):
            self._worker.run(self)

    def stop(self) -> None:
        self._is_stopped = True

    def sleep(self, seconds: float) -> bool:
        if self._is_stopped:
            raise InterruptedError
        return super().sleep(seconds)

    def wait_for(self, launched: Pass, on_wait: OnWait) -> None:
        seqs = self._worker.engine.loop.scheduler.seqs
        while True:
            seconds, now = self.step_seconds, time.monotonic()  # another thread may change the pace
            if self._is_stopped:
                raise InterruptedError
            if (left := self._stepped + seconds - now) <= 0 and len(seqs) >= self._quorum:
                break
            time.sleep(left if 0 < left < _POLL_SECONDS else _POLL_SECONDS)
            on_wait()
        self._quorum, self._stepped = 0, max(self._stepped + seconds, now - seconds)
        for _ in range(self.echoes):
            self.routers.keep_alive(self._worker.progress())
            self._echoed += len(self.routers.sessions)


class _CountingModel(BlankModel):
    def run(self, plan: Plan, rows: Resolved, masks: Masks) -> list[Outcome]:
        tokens = ([Token(token_at(start + length), -1.0)] for start, length, _ in zip(*rows, strict=True))
        pairs = zip(plan.work, tokens, strict=True)
        return [Outcome(token * work.samples, token * (work.outputs - work.samples), 0) for work, token in pairs]


def token_at(position: int) -> int:
    return 32 + position % _VOCABULARY


def _compile(grammar: Grammar) -> Future[HashingMatcher]:
    (future := Future[HashingMatcher]()).set_result(HashingMatcher())
    return future
