"""A worker process as `baton serve` starts it. Its settings come in the environment, out of sight of `ps`."""

import os
import shutil
import socket
import sys
import threading
import traceback
from contextlib import suppress

from engine.errors import LaunchError
from engine.settings import Settings
from server.cli.console import start_logging
from server.cli.options import from_environment
from server.cli.supervisor import REPORT_BYTES


def main(name: str, link_descriptor: str, folder: str) -> int:
    link = socket.socket(fileno=int(link_descriptor))
    link.set_inheritable(False)
    threading.Thread(target=_end_with_launcher, args=(link, folder), daemon=True).start()
    try:
        from disagg.processes import run_worker

        settings = Settings(**from_environment(os.environ))
        start_logging(settings.log_level, f"{name}[{os.getpid()}]")
        run_worker(settings)
    except LaunchError as error:
        report = str(error)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0][:1000]
        report = f"{summary}\n{traceback.format_exc()[-REPORT_BYTES // 2 :]}"
    else:
        return 0
    with suppress(OSError):
        link.sendall(report.encode(errors="replace")[:REPORT_BYTES])
    return 1


def _end_with_launcher(link: socket.socket, folder: str) -> None:
    """The launcher never writes, so this read ends only if it died without cleaning up."""
    with suppress(OSError):
        link.recv(1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
