"""The router's side of the fleet, on asyncio: the socket, the clock and the served weights' file. `Fleet` decides."""

import asyncio
import logging
import time
from collections.abc import Callable

from disagg import wire
from disagg.clock import WatchClock
from disagg.routing.control import Call
from disagg.routing.desired import RouterStatus, Steps
from disagg.routing.fleet import Fleet
from disagg.routing.membership import Membership
from disagg.routing.relay import WeightRelay
from disagg.routing.state_folder import OpenStore
from disagg.sockets.transport import Listener, Sockets
from disagg.weights.errors import OutcomeUnknown, UpdateFailed
from disagg.weights.store import Staged
from engine.request import Finish
from engine.settings import AdmissionSettings, FleetSettings

log = logging.getLogger(__name__)


class Router:
    def __init__(
        self,
        settings: FleetSettings,
        admission: AdmissionSettings,
        context_length: int | None,
        endpoint: str,
        tokenizer: str,
        state: OpenStore,
        observe: Callable[[str, float], object],
    ) -> None:
        """`tokenizer` is the digest that workers must have."""
        self._sockets = Sockets(settings)
        self._listener = Listener(self._sockets, endpoint)
        self.endpoint = self._listener.endpoint
        self._clock = WatchClock()
        membership = Membership(tokenizer, context_length, settings.worker_timeout)
        self.fleet = Fleet(admission, membership, self._send, state, time.time_ns, observe, state.name)
        self.weights = WeightRelay(
            state.weights, membership, self._send, settings.worker_timeout, self.fleet.adapters_in_use
        )
        self.store, self._loop = state, asyncio.get_running_loop()
        self._is_open, self._read_is_due = False, False

    async def start(self, describe: Callable[[], RouterStatus]) -> None:
        """It serves on the running loop from here on. Raises LaunchError, and is then closed."""
        try:
            await self.store.join(describe, self.wake)
        except BaseException:
            self._sockets.close()
            raise
        self._is_open = True
        self._loop.add_reader(self._listener.socket.fileno(), self._read)
        self.wake()
        self._tick()

    async def close(self) -> None:
        self.fleet.end_all(Finish("abort", "the server is shutting down"))
        self._loop.remove_reader(self._listener.socket.fileno())
        self._timer.cancel()
        self._is_open = False
        refusal = UpdateFailed("the server is shutting down")
        if self.store.is_shared:  # the other routers go on with whatever has been saved
            refusal = OutcomeUnknown("this router is shutting down, so the change may or may not have been saved")
        while self.fleet.control.calls:
            self.fleet.control.calls.popleft().on_done(refusal)
        await self.store.leave()
        if staged := self.weights.staged:
            log.info("%s stays for the next launch (%d MB); --fresh deletes it", staged.path, staged.size // 10**6)
        self._keep_served_file()
        self._sockets.close()

    async def call(self, steps: Steps, staged: Staged | None = None, overtakes: bool = False) -> None:
        """Run a call of `fleet.control` in its turn, even if the caller is cancelled, and then release `staged`.

        It returns once every rank in service, and every other router, has followed. Raises UpdateFailed.
        """
        done: asyncio.Future[UpdateFailed | None] = self._loop.create_future()

        def on_done(error: UpdateFailed | None) -> None:
            self._keep_served_file()
            if staged:
                staged.release()
            if not done.cancelled():
                done.set_result(error)

        if self._is_open:
            self.fleet.call(Call(steps, on_done, overtakes))
        else:
            on_done(UpdateFailed("the server is shutting down"))
        if error := await done:
            raise error

    async def abort(self, scope: wire.CancelScope, id: str = "") -> None:
        """Ends requests, on every router."""
        done = asyncio.Event()
        self.fleet.abort_everywhere(scope, done.set, id)
        await done.wait()

    def wake(self) -> None:
        """A call may be able to go on."""
        if self._is_open:
            self.fleet.wake()
            self._keep_served_file()

    def _keep_served_file(self) -> None:
        self.weights.keep(self.fleet.control.state if self._is_open else wire.State(0), self._clock())

    def _send(self, worker: str, message: wire.Message | wire.Refused) -> bool:
        # ZMQ's descriptor signals edges, and a send can swallow the edge of a message that has come in.
        if not self._read_is_due:
            self._read_is_due = True
            self._loop.call_soon(self._read)
        return self._listener.send(worker, message)

    def _read(self) -> None:
        self._read_is_due = False
        if self._is_open:
            for sender, frame in self._listener.receive():
                if message := self.fleet.receive(sender, frame, now := self._clock()):
                    self.weights.receive(sender, message, now)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(wire.HEARTBEAT_SECONDS, self._tick)
        self._read()
        self.fleet.tick(self._clock())
        self._keep_served_file()
