"""The process that every child is forked from, so that a launch imports torch once. It runs no thread and no model.

multiprocessing's forkserver would run the caller's `__main__` again, search the working folder for modules, unpickle
from a listening socket, and report every child as dead if it were killed itself.
"""

import atexit
import ctypes
import fcntl
import gc
import inspect
import json
import os
import pkgutil
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import msgspec

from engine.errors import LaunchError

_PR_SET_CHILD_SUBREAPER = 36


class ForkServer:
    """The way to the server, which a process shares with its children. It starts when needed, and again if it dies."""

    def __init__(self) -> None:
        self.requests: socket.socket | None = None
        self.pid = 0
        self.process: subprocess.Popen[bytes] | None = None  # unless a parent started it
        self._lock = threading.Lock()

    def request(self, modules: list[str], folder: str, descriptors: list[int]) -> None:
        def send(requests: socket.socket) -> None:
            socket.send_fds(requests, [json.dumps([modules, folder]).encode()], [*descriptors, requests.fileno(), 1, 2])

        with self._lock:
            try:
                send(self.requests or self._start())
            except ConnectionError:
                send(self._start())
        self.wake()

    def wake(self) -> None:
        """A stopped server would start no child, and report no death."""
        with suppress(OSError):
            os.kill(self.pid, signal.SIGCONT)

    def close(self) -> None:
        if self.requests:
            self.requests.close()
        if self.process:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)  # any longer, and it is in the middle of an import
            self.process.kill()
            self.process.wait()
        self.requests = self.process = None

    def _start(self) -> socket.socket:
        self.close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as it; it.serve({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                env=environment() | {"OPENBLAS_NUM_THREADS": "1"},  # or importing numpy starts threads
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C reaches only the command, which stops things in order
            )
        self.requests, self.pid = ours, self.process.pid
        return ours


server = ForkServer()
atexit.register(server.close)


def environment() -> dict[str, str]:
    """Less Baton's keys. A child that needs one finds it in its arguments."""
    return {name: value for name, value in os.environ.items() if not re.fullmatch("BATON_.*_KEY", name)}


def serve(descriptor: int) -> None:
    """Until every process that could ask for a child has gone."""
    set_name("fork server")
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a container may have no init to reap orphans
    gc.disable()  # collections would be a tenth of an import's time
    server.pid, requests, (woken, alarm) = os.getpid(), socket.socket(fileno=descriptor), socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, Connection] = {}
    folders = set()
    while True:
        if woken in wait([woken, requests]):
            woken.recv(4096)
            _reap(children)
            continue
        message, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 64)
        if not message:
            break
        (modules, folder), reports = json.loads(message), Connection(descriptors.pop(0))
        folders.add(folder)
        try:
            for module in modules:
                import_module(module)
            gc.freeze()  # so that a child's collections leave these pages shared
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                unused: list[Any] = [requests, woken, alarm, *children.values()]
                for each in unused:
                    each.close()
                _be_a_child(reports, *descriptors)
            children[pid] = reports
        except Exception as error:  # a broken install, or no memory or process slot
            with reports:
                _report_failure(reports, error)
        for each in descriptors:
            os.close(each)
    for folder in filter(None, folders):
        shutil.rmtree(folder, ignore_errors=True)
    for pid in children:
        os.waitpid(pid, 0)
    os._exit(0)  # taking torch down in order takes most of a second


def _reap(children: dict[int, Connection]) -> None:
    with suppress(ChildProcessError):  # there are none
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if reports := children.pop(ended[0], None):
                with reports:
                    _report(reports, code=os.waitstatus_to_exitcode(ended[1]))


def _be_a_child(reports: Connection, lifeline: int, *descriptors: int) -> None:
    code, (*more, requests, out, err) = 1, descriptors
    try:
        # The kernel kills this process, even stopped or wedged, once its parent writes to this pipe or closes it.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if wait([lifeline], 0):
            return
        os.setpgid(0, 0)
        os.dup2(out, 1)
        os.dup2(err, 2)
        name, target, arguments, variables, here = json.loads(reports.recv_bytes())
        with suppress(OSError):  # `sudo -u` may start a command in a folder that it cannot enter
            os.chdir(here)
        set_name(name)
        _report(reports, pid=os.getpid())
        os.environ.clear()
        os.environ.update(variables)
        server.requests = socket.socket(fileno=requests)
        gc.enable()
        function = pkgutil.resolve_name(target)
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        types = [Any if each.annotation is each.empty else each.annotation for each in parameters]
        result = function(*map(msgspec.convert, arguments, types), *(socket.socket(fileno=each) for each in more))
        _report(reports, result=result)
        code = 0
    except BaseException as error:
        _report_failure(reports, error)
    finally:
        os._exit(code)  # the destructor of a broken collective may hang


def set_name(name: str) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def _report(reports: Connection, **news: object) -> None:
    with suppress(OSError):  # the parent has gone
        reports.send_bytes(json.dumps(news).encode())


def _report_failure(reports: Connection, error: BaseException) -> None:
    """Short enough for a socket's buffer, so that a dying child never waits for its parent."""
    if isinstance(error, LaunchError):
        return _report(reports, reason=str(error)[:4000])
    reason = f"{type(error).__name__}: {error}".partition("\n")[0][:1000]
    return _report(reports, reason=reason, traceback=traceback.format_exc()[-4000:])
