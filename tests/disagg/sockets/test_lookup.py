"""A name stands for every router that it has an address of, as they come and go."""

import socket
import threading
from contextlib import ExitStack, closing

import pytest

from baton.cli import worker
from baton.sim.mock_worker import MockWorker
from disagg import wire
from disagg.sockets import lookup
from disagg.sockets.lookup import Lookup
from disagg.sockets.transport import Dialer, Listener, Sockets
from engine.errors import LaunchError
from engine.settings import FleetSettings, Settings
from tests.etcd import EtcdCluster, free_ports
from tests.fleet import Fleet
from tests.processes import wait_until

KEY = "0123456789abcdef"
PROBE = {"input_ids": [1, 2], "sampling_params": {"max_new_tokens": 2}}


@pytest.fixture
def names(monkeypatch):
    """A name server. A name that it has an event for is answered when that is set."""
    known = {}

    def getaddrinfo(host, *arguments, **options):
        if isinstance(known.get(host), threading.Event):
            known[host].wait(30)
        if not isinstance(addresses := known.get(host), list):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET6 if ":" in each else socket.AF_INET, 1, 6, "", (each, 0)) for each in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(lookup, "_LOOKUP_SECONDS", 0.005)
    return known


def test_the_addresses_of_a_name_are_followed_and_outlive_its_server(names, caplog):
    names["routers"] = ["127.0.0.2", "::1", "127.0.0.1"]
    with closing(Lookup(["tcp://routers:7", "ipc:///a"])) as found:
        wait_until(lambda: list(found.endpoints()) == ["tcp://127.0.0.1:7", "tcp://127.0.0.2:7", "ipc:///a"], 30)
        names["routers"] = ["::1"]
        expected = {"tcp://[::1]:7": "tcp://routers:7", "ipc:///a": "ipc:///a"}
        wait_until(lambda: found.endpoints() == expected, 30)
        del names["routers"]
        wait_until(lambda: "cannot reach routers" in caplog.text, 30)
        assert found.endpoints() == expected


def test_a_slow_lookup_holds_up_neither_its_caller_nor_another_name(names):
    names.update(slow=(answered := threading.Event()), quick=["127.0.0.1"])
    with closing(Lookup(["tcp://slow:1", "tcp://quick:2"])) as found:
        wait_until(lambda: list(found.endpoints()) == ["tcp://127.0.0.1:2"], 20)
        answered.set()


def test_dialling_again_drops_what_was_queued_for_a_router_that_is_away(tmp_path_factory):
    endpoint = f"ipc://{tmp_path_factory.mktemp('s')}/r"
    with closing(Sockets(FleetSettings())) as sockets:
        dialer = Dialer(sockets, endpoint, "rank")
        dialer.send(wire.Abort("old")), dialer.redial(), dialer.send(wire.Abort("new"))
        listener = Listener(sockets, endpoint)
        assert wait_until(lambda: list(listener.receive()), 30) == [("rank", wire.encode(wire.Abort("new")))]


def test_what_is_left_in_a_connection_that_was_replaced_comes_from_no_second_peer(tmp_path_factory):
    endpoint, old, new = f"ipc://{tmp_path_factory.mktemp('s')}/r", wire.Abort("old"), wire.Abort("new")
    with closing(Sockets(FleetSettings())) as sockets:
        listener, heard = Listener(sockets, endpoint), []
        (first := Dialer(sockets, endpoint, "rank")).send(old), first.send(old)
        wait_until(lambda: next(listener.receive(), None), 30)
        (second := Dialer(sockets, endpoint, "rank")).send(new)
        wait_until(lambda: listener.send("rank", new) and list(second.receive()), 30)
        first.close()
        wait_until(lambda: second.send(new) and not heard.extend(listener.receive()) and len(heard) > 1, 30)
    assert {name for name, _ in heard} <= {"rank", ""}


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ("tcp://127.0.0.1:1,", "--router must be given as"),
        ("tcp://127.0.0.1:1,127.0.0.1:2", "got 127.0.0.1:2"),
        (",".join(f"tcp://127.0.0.1:{port}" for port in range(1, 66)), "65 routers; the limit is 64"),
    ],
    ids=["empty", "no scheme", "too many"],
)
def test_each_router_of_a_list_is_checked(given, error):
    with pytest.raises(LaunchError, match=error):
        worker.run(["--model-path", "unused", "--router", given, "--cluster-key", KEY])


@pytest.mark.slow
@pytest.mark.parametrize("bound", [("127.0.0.1", "127.0.0.2"), ("0.0.0.0",)], ids=["two routers", "one at both"])
def test_a_worker_serves_each_router_behind_a_name_once(tiny, monkeypatch, caplog, bound):
    addresses, (port,), real = ["127.0.0.1"], free_ports(1), lookup._addresses
    monkeypatch.setattr(lookup, "_addresses", lambda host: addresses[:] if host == "routers" else real(host))
    settings = Settings.of(model_path=str(tiny), router=f"tcp://routers:{port}", cluster_key=KEY)
    with ExitStack() as stack:
        store = ("--state-store", stack.enter_context(EtcdCluster()).url, "--cluster-key", KEY)
        routers = [
            stack.enter_context(Fleet(tiny, *store, "--worker-endpoint", f"tcp://{host}:{port}", command="router"))
            for host in bound
        ]
        (thread := threading.Thread(target=(mock := MockWorker(settings, 0.001)).run)).start()
        stack.callback(thread.join, 30), stack.callback(mock.stop)
        routers[0].wait_until(lambda: routers[0].get("/ready").status_code == 200)
        addresses.append("127.0.0.2")
        wait_until(lambda: len(bound) == 2 or "are one router" in caplog.text)
        for router in routers:
            router.wait_until(lambda router=router: router.post("/generate", PROBE).status_code == 200)
        assert len(mock.routers.sessions) == len(bound)
