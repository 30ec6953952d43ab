"""Clients that each send a request to any router, go on at any other if its stream breaks, and check the reply."""

import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from benchmarks.soak.fault import Fault
from benchmarks.soak.fleet import PATIENCE_SECONDS
from benchmarks.soak.history import History, Window
from benchmarks.soak.reference import Reference
from benchmarks.soak.replies import Refused, Reply
from benchmarks.soak.traffic import Request, Traffic

REFUSALS = "refusals for want of a worker"
RESUMED, OUTLIVED = "streams resumed by Last-Event-ID", "streams resumed after their router was killed"
UNLOADED = "requests refused, as their adapter was not loaded"
_HANG_UP_CHANCE, _DROP_CHANCE = 0.1, 0.15


@dataclass(frozen=True)
class Load:
    clients: int
    new_tokens: int
    seed: int
    adapters: Sequence[str] = ()  # names
    think_seconds: float = 0  # between a client's requests, on average


class Clients:
    def __init__(self, http: httpx.Client, urls: list[str], history: History, reference: Reference, load: Load) -> None:
        self._http, self._urls, self._history, self._reference, self._load = http, urls, history, reference, load
        self._totals: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._threads: list[Future[None]] = []
        self.route = ""  # if set, every new request goes there
        self._busy = 0
        self._is_held = self._is_over = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """It does not wait for open requests at the end: the fleet may hold them for good."""
        pool, load = ThreadPoolExecutor(self._load.clients), self._load
        self._threads = [pool.submit(self._run, random.Random(f"{load.seed} {each}")) for each in range(load.clients)]
        try:
            yield
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
            pool.shutdown(wait=False)

    @property
    def are_idle(self) -> bool:
        return not self._busy

    def hold(self, is_held: bool) -> None:
        """While they are held, they begin no request."""
        with self._changed:
            self._is_held = is_held
            self._changed.notify_all()

    def rush(self) -> None:
        """All stop thinking, so that a disturbance meets a full fleet."""
        self.hold(False)

    def totals(self) -> Counter[str]:
        with self._changed:
            return self._totals.copy()

    def raise_any_fault(self) -> None:
        for thread in self._threads:
            if thread.done():
                thread.result()

    def _run(self, rng: random.Random) -> None:
        traffic = Traffic(rng, self._reference.tokenize, self._load.new_tokens, self._load.adapters)
        while self._begin(rng.uniform(0, 2 * self._load.think_seconds)):
            request, began = traffic.draw(self.route), time.monotonic()
            reply = Reply(request.route, request.body | ({"lora_path": request.adapter} if request.adapter else {}))
            try:
                proved = list(self._fetch(request, reply, began, rng))
                if reply.last_id or reply.choices[0].finish:
                    proved += self._reference.check(request, reply.choices, self._history.since(began, request.adapter))
            except (Fault, httpx.HTTPError) as error:
                what = error if isinstance(error, Fault) else f"a request hung or was lost: {error!r}"
                sent = f"{request.route} {json.dumps(request.body)}, with the adapter {request.adapter!r}"
                raise Fault(f"{what}\nThe request was {sent}") from None
            if "exact replies" in proved:
                traffic.remember(reply.choices[0].prompt + reply.choices[0].ids)
                proved += [f"exact requests, {feature}" for feature in request.features]
            with self._changed:
                self._totals.update(proved)
                self._busy -= 1

    def _begin(self, think_seconds: float) -> bool:
        with self._changed:
            self._changed.wait(think_seconds)
            self._changed.wait_for(lambda: self._is_over or not self._is_held)
            self._busy += 1
            return not self._is_over

    def _fetch(self, request: Request, reply: Reply, began: float, rng: random.Random) -> Iterator[str]:
        """It hangs up after a few events, or after a short silence, which may be before the reply begins."""
        hangs_up, was_cut = rng.random() < _HANG_UP_CHANCE, False
        most = rng.randint(1, 12) if request.body["stream"] and (hangs_up or rng.random() < _DROP_CHANCE) else None
        silence = {"timeout": rng.uniform(0.02, 0.3)} if hangs_up and not most else {}
        while not self._is_over:
            resumes = bool(reply.last_id)
            try:
                if reply.read(self._http, rng.choice(self._urls), most, **silence):
                    yield from [RESUMED, f"{RESUMED}, {request.route}", *[OUTLIVED] * was_cut] * resumes
                    return
                if hangs_up:
                    yield "hang-ups in a stream"
                    return
                most = None
                continue
            except httpx.TimeoutException:
                if silence:
                    return
                raise
            except httpx.TransportError as error:
                if not self._history.since(began, "").may_break:
                    raise
                was_cut |= bool(reply.last_id) and not isinstance(error, httpx.ConnectError)
            except Refused as refusal:
                window = self._history.since(began, request.adapter)
                if not re.match("503 .*(no worker is ready|still starting)", str(refusal)):
                    yield excuse(refusal, window)
                    return
                yield from [] if window.may_break else [REFUSALS]
            if time.monotonic() > began + PATIENCE_SECONDS:
                raise Fault("no router took the request")
            time.sleep(0.05)


def excuse(refusal: Refused, window: Window) -> str:
    """Raises it, unless the docs allow it after what was done to the fleet."""
    words, has_changed = str(refusal), len(window.versions) > 1 or len(window.adapters) > 1
    if words.startswith("404") and None in window.adapters:
        return UNLOADED
    if "Last-Event-ID" in words and "aborted" in words and window.may_abort:
        return "streams not resumed, as they were aborted"
    if "Last-Event-ID" in words and "weights" in words and has_changed:
        return "streams not resumed, as their weights or adapter had changed"
    raise refusal
