"""The process behind an `LLM`, forked to spare its imports. It also shows its counters, which `LLM` does not."""

import asyncio
import io
import os
import socket
import sys

import msgspec

from baton.library import host
from server.routes.status import _server_info


def main(log: str, status: str, flags: socket.socket, caller: socket.socket) -> None:
    """Whoever connects to the socket at `status` gets what /metrics and /server_info would give."""
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 2)
    serve = host._serve

    async def serve_and_show(caller, service, launch):
        def show(reader, writer):
            writer.write(msgspec.json.encode([service.metrics.page().decode(), _server_info(service)]))
            writer.close()

        async with await asyncio.start_unix_server(show, status):
            await serve(caller, service, launch)

    host._serve, sys.stdin = serve_and_show, io.TextIOWrapper(flags.makefile("rb"))
    host.main(caller, os.getppid())
