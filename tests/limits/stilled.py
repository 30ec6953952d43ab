"""A real router on a clock that the case moves."""

import asyncio
import selectors
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Event, Thread
from types import SimpleNamespace
from unittest.mock import patch

from baton.launch import frontend
from baton.launch.network import listen, url_of
from baton.launch.placeholder import Placeholder
from baton.launch.supervisor import Supervisor
from baton.launch.tls import tls_context
from baton.launch.workers import Launch
from disagg.clock import WatchClock
from disagg.routing.state_folder import open_store
from engine.settings import Settings
from tests.fleet import REPLY_SECONDS, Fleet
from tests.limits.case import Case

_POLL_SECONDS = 0.011  # a shorter wait is for another process, so it passes in real time


class _Hands(selectors.DefaultSelector):
    """An event loop on it skips its waits as far as `until`, and there its clock stands still."""

    def __init__(self):
        super().__init__()
        self.now, self.goal = 0.0, (0.0, Event())

    def time(self):
        return self.now

    def new_loop(self):
        (loop := asyncio.SelectorEventLoop(self)).time = self.time
        return loop

    def select(self, timeout):
        (until, reached), timeout = self.goal, 1 if timeout is None else timeout
        if is_early := self.now < until:
            step = min(timeout, until - self.now)
        else:
            step = timeout if timeout < _POLL_SECONDS else 0
        if not (events := super().select(0 if is_early else min(timeout, _POLL_SECONDS))):
            self.now += step
            if timeout and not step:
                reached.set()
        return events


class _Stilled(Fleet):
    """The process is a real worker. Its router is a thread here."""

    def __init__(self, settings, endpoint, listener, placeholder, hands, listens):
        self.model, self.weights = Path(settings.model.model_path), Path(settings.state.weights_dir)
        self.listener, self.url = listener, url_of(listener, "http")
        self.signal = SimpleNamespace(received=False, urgent=False)
        self._hands, self._listens, self._is_plain = hands, listens, not placeholder.tls
        self._router = Thread(target=self._route, args=(settings, endpoint, placeholder), daemon=True)
        flags = "--router", endpoint, "--threads", 1, "--worker-timeout", 3600, "--weights-dir", self.weights
        super().__init__(self.model, *flags, "--max-total-tokens", 1024, command="worker")

    def _route(self, settings, endpoint, placeholder):
        with (
            closing(open_store(settings.state, str(self.model), 1)) as state,
            asyncio.Runner(loop_factory=self._hands.new_loop) as runner,
        ):
            launch = Launch(settings, self.model, endpoint, state, Supervisor())
            runner.run(frontend.run_frontend(launch, placeholder, self.signal))

    def __enter__(self):
        try:
            self._router.start()
            self.wait_until(lambda: self._listens.is_set() or not self._router.is_alive(), REPLY_SECONDS)
            assert self._listens.is_set(), "the router has ended"
        except BaseException:
            self.stop()
            raise
        return super().__enter__()

    def _healthy(self):
        self.wait(0.1)
        return not self._is_plain or self.get("/ready").status_code == 200

    def wait(self, seconds):
        """Afterwards the router has done all that was due by then."""
        self._hands.goal = self._hands.now + seconds, (reached := Event())
        self.wait_until(lambda: reached.wait(0.01) or not self._router.is_alive(), REPLY_SECONDS)

    def stop(self):
        self.signal.received = self.signal.urgent = True
        try:
            self.wait_until(lambda: self.wait(1) or not self._router.is_alive())
        finally:
            self.process.kill()
            self.process.wait(REPLY_SECONDS)


@contextmanager
def stilled(model, **settings):
    """Every timeout but the worker's is at its default. The patches end here, even if the router's thread does not."""
    with ExitStack() as stack:
        hold, listens = stack.enter_context, Event()
        folder, hands = Path(hold(tempfile.TemporaryDirectory(dir="/tmp"))), hold(_Hands())
        own = {"state_store": (folder / "state").as_uri(), "weights_dir": str(folder / "weights")}
        settings = Settings.of(model_path=str(model), worker_timeout=3600, **own, **settings)
        hold(patch.object(WatchClock.__init__, "__defaults__", (hands.time,)))
        hold(patch.multiple(frontend, time=SimpleNamespace(monotonic=hands.time), announce=lambda *_: listens.set()))
        hold(patch("baton.launch.service.gc"))
        placeholder = Placeholder(listener := hold(listen("127.0.0.1", 0)), tls_context(settings.http))
        stack.callback(placeholder.hand_over)
        yield hold(_Stilled(settings, f"ipc://{folder}/router", listener, placeholder, hands, listens))


def after(words, shape, attempt, refusal, late=0.5, settings=lambda rigs: {}):
    """`attempt(fleet, seconds)` lets so long pass in the middle of something: just under the limit, and just over."""

    def once(rigs, seconds):
        with stilled(rigs.tiny, **settings(rigs)) as fleet:
            return attempt(fleet, seconds)

    return Case(words, shape, "own", lambda rigs, at: (once(rigs, at - 0.2), once(rigs, at + late)), refusal, 512)
