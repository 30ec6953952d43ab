"""The router's end of a trainer's process group: starts the receiver, gives it orders and keeps the deadlines."""

import asyncio
import socket

import msgspec

from disagg.weights.errors import UpdateFailed
from disagg.weights.orders import Join, Order, Probe, Receive, Report
from engine.process.child import Child

_START_SECONDS = 120  # to import torch on a busy host
_PROBE_SECONDS = 5
_decode = msgspec.json.Decoder(Report).decode


class Group:
    def __init__(self, join: Join, timeout: float, gpu: int) -> None:
        self.spec = join
        self.left = ""  # why, once the fleet is no longer in the group
        self._timeout = timeout
        self._turn = asyncio.Lock()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._link, theirs = socket.socketpair()
        with theirs:
            self._receiver = Child("receiver", "disagg.weights.receiver:serve", gpu, sockets=[theirs])

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    async def join(self) -> None:
        await self._ask(self.spec, _START_SECONDS)

    async def receive(self, order: Receive) -> None:
        await self._ask(order, self._timeout)

    async def is_alive(self) -> bool:
        """Whether the trainer answers now. If not, the fleet leaves the group."""
        try:
            await self._ask(Probe(), min(self._timeout, _PROBE_SECONDS))
        except UpdateFailed:
            return False
        return True

    async def leave(self, reason: str) -> None:
        """An order in progress fails, and so do the trainer's broadcasts, instead of hanging."""
        self.left = self.left or reason
        self._receiver.kill()
        while not self._receiver.has_ended():
            await asyncio.sleep(0.01)
        if self._streams:
            self._streams[1].close()

    async def _ask(self, order: Order, first_wait: float) -> None:
        async with self._turn:
            report = Report(fatal=True) if self.left else await self._exchange(order, first_wait)
            if report.fatal:
                await self.leave(report.error)
                raise UpdateFailed(f"group {self.spec.name}: {self.left}")
            if report.error:
                raise UpdateFailed(report.error)

    async def _exchange(self, order: Order, seconds: float) -> Report:
        try:
            reader, writer = self._streams = self._streams or await asyncio.open_connection(sock=self._link)
            writer.write(msgspec.json.encode(order) + b"\n")
            while not (report := _decode(await asyncio.wait_for(reader.readuntil(), seconds))).done:
                seconds = self._timeout
        except TimeoutError:
            return Report(error=f"the trainer was silent for {seconds:g} s", fatal=True)
        except (OSError, EOFError):
            return Report(error="the process that receives from the trainer has died", fatal=True)
        return report
