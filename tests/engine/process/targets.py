"""What the tests' children run."""

import ctypes
import os
import socket
import sys
import time
from dataclasses import dataclass

import psutil

from engine.errors import LaunchError
from engine.process.child import Child

HERE = "tests.engine.process.targets"
IMPORTED_BY = os.getpid()


@dataclass
class Point:
    x: float
    path: str


def describe(point: Point, link: socket.socket):
    link.sendall(b"hello")
    print("printed", file=sys.stderr)
    return [repr(point), os.getcwd(), dict(os.environ), IMPORTED_BY]


def end(how):
    if how == "refusal":
        raise LaunchError("change this")
    if how == "bug":
        raise KeyError("x" * 1_000_000)
    os._exit(7)


def sleep():
    time.sleep(300)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(300)


def start_a_child(target, link):
    child = Child("grandchild", f"{HERE}:{target}")
    while not child.pid:
        time.sleep(0.01)
    link.sendall(b"%d" % child.pid)
    sleep()


def threads_and_cuda():
    spy = sys.modules["tests.engine.process.cuda_spy"]
    return [psutil.Process().parent().num_threads(), spy.calls, "triton" in sys.modules]
