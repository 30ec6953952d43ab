"""The process that an `LLM` starts: `baton serve` with a socket pair in place of the port."""

import asyncio
import json
import logging
import os
import re
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from baton.launch.offline import offline_settings, run_offline
from baton.launch.signals import StopSignal
from baton.launch.workers import Launch
from baton.library import wire
from baton.library.reply import Reply
from baton.options import parse_options
from baton.options.option import SETTINGS
from disagg.routing.fleet import Unavailable
from disagg.weights.errors import UpdateFailed
from engine.errors import LaunchError, RequestError
from server.errors import GenerationFailed

if TYPE_CHECKING:
    from server.service import Service

log = logging.getLogger("baton.library")

_DEFAULTS = {"max_reply_logprobs": 1 << 62}  # the limit guards a server from its clients
_WATCH_MILLISECONDS = 200


def main(caller: socket.socket, parent: int) -> None:
    stop = StopSignal()
    caller.setblocking(True)
    threading.Thread(target=_stop_after, args=(caller, parent), daemon=True).start()

    def tell(news: wire.News) -> None:
        with suppress(OSError):
            caller.sendall(wire.frame(wire.Report(wire.LAUNCH, news)))

    @lru_cache(maxsize=1)  # so only a change is told
    def show(fraction: float) -> None:
        tell(wire.Loading(fraction))

    try:
        given = parse_options("serve", json.loads(sys.stdin.read() or "[]"), SETTINGS)
        settings = offline_settings(given.with_defaults(_DEFAULTS))
        run_offline(settings, stop, show, partial(_serve, caller))
    except LaunchError as error:
        tell(wire.Failed("LaunchError", _as_keys(error).replace("; see help", "")))


def _stop_after(caller: socket.socket, parent: int) -> None:
    """A fork of the parent may outlive it, and keep the socket open."""
    poll = select.poll()
    poll.register(caller, select.POLLRDHUP)
    while os.getppid() == parent and not poll.poll(_WATCH_MILLISECONDS):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _as_keys(error: Exception) -> str:
    text = str(error).replace("unknown flag", "unknown setting")
    return re.sub(r"(?<![\w/-])--([a-z][a-z\d-]*)", lambda flag: flag[1].replace("-", "_"), text)


async def _serve(caller: socket.socket, service: "Service", launch: Launch) -> None:
    from baton.library.calls import Calls

    reader, writer = await asyncio.open_unix_connection(sock=caller.dup())
    calls, running = Calls(service), dict[int, asyncio.Task[None]]()

    def tell(call: int, news: wire.News) -> None:
        if not writer.is_closing():
            writer.write(wire.frame(wire.Report(call, news)))

    async def answer(call: int, work: wire.Work) -> None:
        replies: list[Reply] = []

        def emit(reply: Reply) -> None:
            if not replies:  # one message for a round of the loop, since each wakes two threads of the caller
                asyncio.get_running_loop().call_soon(flush)
            replies.append(reply)

        def flush() -> None:
            if replies:
                tell(call, wire.Pieces(replies))
                replies.clear()

        ending: wire.News = wire.Done()
        try:
            match work:
                case wire.Generate():
                    await calls.generate(work, emit)
                case wire.Update():
                    await calls.update(work)
                case wire.Adapter():
                    await calls.change_adapter(work)
                case wire.Memory():
                    await calls.change_memory(work)
        except Exception as error:
            ending = _failure(error)
        flush()
        tell(call, ending)

    tell(wire.LAUNCH, wire.Ready(launch.scratch))
    try:
        with suppress(EOFError, OSError):
            while True:
                (size,) = wire.LENGTH.unpack(await reader.readexactly(wire.LENGTH.size))
                order = wire.decode_order(await reader.readexactly(size))
                if order.work:
                    task = running[order.call] = asyncio.create_task(answer(order.call, order.work))
                    task.add_done_callback(lambda _, call=order.call: running.pop(call))  # type: ignore[misc]
                elif order.call in running:
                    running[order.call].cancel()
    finally:
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)
        writer.close()


def _failure(error: Exception) -> wire.Failed:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, RequestError):
        return wire.Failed("RequestError", str(error))
    if isinstance(error, GenerationFailed | Unavailable | UpdateFailed):
        return wire.Failed("BatonError", str(error))
    log.error("a call failed", exc_info=error)
    return wire.Failed("BatonError", f"an internal error, whose traceback is on stderr: {error!r}")


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
