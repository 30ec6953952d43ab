"""--kv-port, with real workers."""

import shutil
import socket
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from disagg.sockets.transport import Sockets
from engine.errors import LaunchError
from engine.settings import FleetSettings
from tests.fleet import LAUNCH_SECONDS, Command, Fleet
from tests.served import ALL_REMOTE

KEY = "--cluster-key", "the-cluster-key-of-these-tests"


def free_ports(count):
    """The first of a run, below those that the kernel hands out."""
    for first in range(21000, 22000, count):
        with suppress(OSError), ExitStack() as probes:
            for port in range(first, first + count):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no ports are free")


@pytest.mark.slow
def test_each_rank_of_each_worker_takes_the_next_port(tiny):
    first = free_ports(4)
    flags = "--worker-endpoint", f"tcp://127.0.0.1:{first}", "--kv-port", first + 1, "--dp-size", 2
    with Fleet(tiny, *KEY, *ALL_REMOTE, *flags) as fleet:
        fleet.wait_until(lambda: [each["state"] for each in fleet.workers()] == ["ready"] * 3, LAUNCH_SECONDS)
        ports = {
            (each["role"], each["rank"]): [
                it.laddr.port - first for it in psutil.Process(each["pid"]).net_connections() if it.status == "LISTEN"
            ]
            for each in fleet.workers()
        }
        assert ports == {("prefill", 0): [1], ("decode", 0): [2], ("decode", 1): [3]}
        fleet.generate(input_ids=[1] * 40, sampling_params={"max_new_tokens": 1})
        fleet.wait_until(lambda: fleet.metric("baton_kv_transfer_bytes_total"))


@pytest.mark.slow
def test_a_port_that_is_taken_is_named_before_the_weights_are_read(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"damaged")
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.create_server(("127.0.0.1", 0)) as router:
        port, endpoint = taken.getsockname()[1], f"tcp://127.0.0.1:{router.getsockname()[1]}"
        with Command("worker", "--model-path", model, *KEY, "--router", endpoint, "--kv-port", port) as worker:
            assert worker.process.wait(LAUNCH_SECONDS)
            assert f"port {port} is in use on 127.0.0.1; choose another with --kv-port" in worker.log()


def test_a_fixed_port_on_every_address_is_refused():
    settings = FleetSettings(router="tcp://127.0.0.1:1", kv_host="0.0.0.0", kv_port=21000)
    with closing(Sockets(settings)) as sockets, pytest.raises(LaunchError, match="no address that other workers can"):
        sockets.listen()
