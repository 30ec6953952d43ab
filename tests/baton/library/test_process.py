"""What the library does to the process that calls it, and what is left when that process ends."""

import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil
import pytest

from tests.processes import alive, named, wait_until

START = """
import os, signal, sys, time
from baton import LLM, BatonError
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
def say(word): print(word, flush=True)
def start(): return LLM(sys.argv[1], prefill_workers=0, threads=1, log_level="debug")
def work(llm):
    for count, _ in enumerate(llm.stream_generate(["a"] * 10_000, max_tokens=200, ignore_eos=True)):
        count or say("working")
"""


class Script:
    """A user's program with no `__main__` guard, among files that have the names of our packages."""

    def __init__(self, process, temporary):
        self.process, self._temporary, self.family = process, temporary, []

    def hears(self, word):
        assert select.select([self.process.stdout], [], [], 200)[0]
        assert self.process.stdout.readline().decode().strip() == word
        self.family += psutil.Process(self.process.pid).children(recursive=True)

    def assert_nothing_is_left(self):
        wait_until(lambda: not any(map(alive, self.family)))
        assert self.family and [name for name in os.listdir(self._temporary) if name.startswith("baton")] == []


@contextmanager
def script(text, model, folder):
    for name in ("server", "engine", "disagg"):
        (folder / f"{name}.py").write_text("MINE = True\n")
    (folder / "main.py").write_text(START + text)
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        env = os.environ | {"TMPDIR": temporary, "PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
        with subprocess.Popen([sys.executable, "main.py", model], cwd=folder, env=env, **pipes) as process:
            try:
                yield Script(process, temporary)
            finally:
                process.kill()


def test_importing_loads_nothing_heavy():
    check = """
import sys, baton
print([name for name in sys.modules if name.startswith(("baton.", "tqdm"))])
from baton import *
print({"torch", "numpy", "pydantic", "fastapi", "zmq", "engine", "server", "disagg"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", check], text=True, timeout=60) == "[]\nset()\n"


@pytest.mark.slow
def test_it_is_a_good_guest_survives_ctrl_c_and_ends_with_an_exception(tiny, tmp_path, capfd):
    text = """
import asyncio, gc, logging, signal, server, engine
def state(): return list(map(signal.getsignal, signal.valid_signals())), logging.root.handlers[:], gc.get_threshold()
before = state()
async def cell(): return start()  # as in a notebook, whose loop is running
llm = asyncio.run(cell())
first = llm.generate("a", seed=1)
try:
    work(llm)
except KeyboardInterrupt:
    assert llm.generate("a", seed=1) == first and state() == before and server.MINE and engine.MINE
    say("interrupted")
input()
assert llm.generate("a", seed=1) == first
say("restarted")
input()
1 / 0
"""
    with script(text, tiny, tmp_path) as user:
        user.hears("working")
        assert [each for process in user.family for each in process.net_connections("inet")] == []
        os.killpg(user.process.pid, signal.SIGINT)
        user.hears("interrupted")
        assert ": abort after" in capfd.readouterr().err
        named("colocated", user.family)[0].kill()
        user.process.stdin.write(b"\n")
        user.hears("restarted")
        user.process.stdin.write(b"\n")
        assert user.process.wait(100) == 1 and not any(map(alive, user.family))
        user.assert_nothing_is_left()


@pytest.mark.slow
def test_a_killed_parent_leaves_nothing_though_its_fork_lives(tiny, tmp_path):
    text = """
llm = start()
if not os.fork():
    try:
        llm.generate("a")
    except BatonError:
        os.read(0, 1)
    os._exit(0)
work(llm)
"""
    with script(text, tiny, tmp_path) as user:
        user.hears("working")
        (fork,) = (each for each in user.family if "main.py" in each.cmdline())
        user.family.remove(fork)
        user.process.kill()
        user.assert_nothing_is_left()
        assert alive(fork)


@pytest.mark.slow
def test_ctrl_c_in_a_launch_leaves_nothing(tiny, tmp_path):
    text = "try:\n    start()\nexcept KeyboardInterrupt:\n    say('interrupted')\ninput()"
    with script(text, tiny, tmp_path) as user:
        parent = psutil.Process(user.process.pid)
        wait_until(lambda: named("fork server", parent.children(recursive=True)))
        user.family = parent.children(recursive=True)
        os.killpg(user.process.pid, signal.SIGINT)
        user.hears("interrupted")
        user.assert_nothing_is_left()


@pytest.mark.slow
def test_a_killed_host_raises(tiny, tmp_path):
    text = "try:\n    work(start())\nexcept BatonError as error:\n    say(error)\ninput()"
    with script(text, tiny, tmp_path) as user:
        user.hears("working")
        psutil.Process(user.process.pid).children()[0].kill()
        user.hears("the model's process has ended, with signal 9")
        user.assert_nothing_is_left()
