"""A real Valkey server on a free port."""

import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import redis

from tests.processes import wait_until
from tests.services import program

PASSWORD = "open-sesame"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Valkey:
    def __init__(self, folder):
        self.port, self._folder = free_port(), folder
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=60)
        self.start()

    def start(self, *more):
        """It is empty."""
        flags = "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD
        self.process = subprocess.Popen(
            [program("valkey-server"), *flags, *more], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait(60)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None
        with suppress(redis.ConnectionError):
            return self.client.ping()
        return False
