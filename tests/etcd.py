"""A real etcd cluster, whose members a test can kill and freeze."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from base64 import b64decode, b64encode
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from tests.processes import wait_until
from tests.services import program


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class EtcdCluster:
    """`with EtcdCluster(3) as etcd:` gives one that has a leader. `etcd.url` is for `--state-store`."""

    def __init__(self, members=1, *flags, tls=None):
        """`tls` is a client's SSLContext, if the flags give the members a certificate."""
        self._program, self._flags, self._tls = program("etcd"), list(map(str, flags)), tls
        self._folder = Path(tempfile.mkdtemp(prefix="baton-etcd-"))
        ports = free_ports(2 * members)
        self.hosts = [f"127.0.0.1:{port}" for port in ports[:members]]
        self.url = f"{'etcds' if tls else 'etcd'}://{','.join(self.hosts)}"
        self._clients = [f"{'https' if tls else 'http'}://{host}" for host in self.hosts]
        self._peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
        self._processes = {}
        self._http = httpx.Client(verify=tls or False, trust_env=False, timeout=2)

    def __enter__(self):
        try:
            for member in range(len(self.hosts)):
                self.start(member)
            self.wait()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for member in list(self._processes):
            self.kill(member)
        self._http.close()
        shutil.rmtree(self._folder)

    def start(self, member=0):
        """With the data that it had. It does not wait."""
        flags = {
            "name": f"m{member}",
            "data-dir": self._folder / f"m{member}",
            "listen-client-urls": self._clients[member],
            "advertise-client-urls": self._clients[member],
            "listen-peer-urls": self._peers[member],
            "initial-advertise-peer-urls": self._peers[member],
            "initial-cluster": ",".join(f"m{index}={peer}" for index, peer in enumerate(self._peers)),
            "heartbeat-interval": 100 if len(self.hosts) > 1 else 10,
            "election-timeout": 1000 if len(self.hosts) > 1 else 100,
        }
        command = [self._program, *(f"--{name}={value}" for name, value in flags.items()), *self._flags]
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with open(self._folder / "log", "ab") as log:
            self._processes[member] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def kill(self, member=0):
        if process := self._processes.pop(member, None):
            process.kill()
            process.wait(30)

    def freeze(self, member=0):
        self._processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, member=0):
        self._processes[member].send_signal(signal.SIGCONT)

    def wipe(self):
        """It starts again with no data."""
        for member in range(len(self.hosts)):
            self.kill(member)
            shutil.rmtree(self._folder / f"m{member}")
        self.__enter__()

    def back_up(self, path):
        self._control("--endpoints", self._clients[0], "snapshot", "save", path)

    def restore(self, path):
        """Of a cluster of one member."""
        self.kill()
        shutil.rmtree(data := self._folder / "m0")
        peers = "--initial-cluster", f"m0={self._peers[0]}", "--initial-advertise-peer-urls", self._peers[0]
        self._control("snapshot", "restore", path, "--name", "m0", "--data-dir", data, *peers)
        self.__enter__()

    def _control(self, *arguments):
        subprocess.run([program("etcdctl"), *arguments], check=True, capture_output=True, env={}, timeout=60)

    def wait(self):
        """Until every member that was started serves."""
        wait_until(
            lambda: all(self._ask(member, "kv/range", {"key": "AA=="}) for member in self._processes),
            context=lambda: (self._folder / "log").read_text()[-2000:],
        )

    def leader(self):
        def find():
            statuses = ((member, self._ask(member, "maintenance/status", {})) for member in self._processes)
            return [member for member, each in statuses if each and each.get("leader") == each["header"]["member_id"]]

        return wait_until(find)[0]

    def get(self, key):
        (pair,) = self.post("kv/range", {"key": b64encode(key.encode()).decode()})["kvs"]
        return b64decode(pair["value"])

    def keys(self, folder):
        span = {"key": b64encode(folder.encode()).decode(), "range_end": b64encode(f"{folder[:-1]}0".encode()).decode()}
        return [b64decode(pair["key"]).decode() for pair in self.post("kv/range", span).get("kvs", ())]

    def post(self, path, body, member=0):
        return self._http.post(f"{self._clients[member]}/v3/{path}", json=body, timeout=30).raise_for_status().json()

    def _ask(self, member, path, body):
        with suppress(httpx.HTTPError):
            return self._http.post(f"{self._clients[member]}/v3/{path}", json=body).raise_for_status().json()
