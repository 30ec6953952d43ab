"""TCP links admit only holders of the cluster key and hide what they carry. Dialers outlive garbage too."""

import os
import select
import socket
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest
import zmq

from disagg import wire
from disagg.sockets.addresses import host_and_port
from disagg.sockets.transport import Dialer, Listener, Sockets
from disagg.transfer import messages
from disagg.workers.idle import GroupSleeper
from engine.errors import LaunchError
from engine.request import Request, SamplingParams
from engine.settings import FleetSettings
from tests.fleet import LAUNCH_SECONDS, Command
from tests.garbage import malformed_frames

KEY, OTHER_KEY = "0123456789abcdef", "0123456789abcdeg"
MESSAGE = wire.Abort("a prompt that nobody else may read")


@pytest.fixture
def sockets_of():
    with ExitStack() as cleanup:

        def opened(key=KEY, **settings):
            cleanup.callback((context := Sockets(FleetSettings(cluster_key=key, **settings))).close)
            return context

        yield opened


def until(predicate):
    deadline = time.monotonic() + 30
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def test_messages_cross_both_ways_and_cannot_be_read_on_the_way(sockets_of):
    listener, seen = Listener(sockets_of(), "tcp://localhost:*"), bytearray()
    with socket.create_server(("127.0.0.1", 0)) as relay:
        relay.settimeout(30)
        dialer = Dialer(sockets_of(), f"tcp://127.0.0.1:{relay.getsockname()[1]}", "worker")
        with relay.accept()[0] as near, socket.create_connection(host_and_port(listener.endpoint)) as far:

            def relayed_to(receiver):
                for source in select.select([near, far], [], [], 0)[0]:
                    seen.extend(data := source.recv(1 << 16))
                    (far if source is near else near).sendall(data)
                return list(receiver.receive())

            dialer.send(MESSAGE)
            assert until(lambda: relayed_to(listener)) == [("worker", wire.encode(MESSAGE))]
            listener.send("worker", MESSAGE, memoryview(b"pages of KV"))
            assert until(lambda: relayed_to(dialer)) == [(wire.encode(MESSAGE), b"pages of KV")]
    assert b"CURVE" in seen and b"nobody" not in seen and b"pages of KV" not in seen


@pytest.mark.parametrize("stranger", ["another key", "no key", "only the listener's public key"])
def test_a_listener_takes_nothing_from_a_stranger(sockets_of, stranger):
    listener = Listener(context := sockets_of(), "tcp://127.0.0.1:*")
    if stranger == "another key":
        dealer = Dialer(sockets_of(OTHER_KEY), listener.endpoint, "stranger").socket
    else:
        dealer = sockets_of().context.socket(zmq.DEALER)
        dealer.linger = 0
        if stranger != "no key":
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
            dealer.curve_serverkey = zmq.curve_public(context.curve_for(listener.endpoint)._listener_secret)
        dealer.connect(listener.endpoint)
    with suppress(zmq.Again):  # if it has been turned away already
        dealer.send(wire.encode(MESSAGE), zmq.NOBLOCK)
    assert set(until(lambda: list(listener.receive()))) == {("", b"")}


def test_a_listener_blames_the_key_only_for_a_handshake_that_it_refused(sockets_of, caplog):
    listener = Listener(sockets_of(), "tcp://127.0.0.1:*")
    with socket.create_connection(host_and_port(listener.endpoint), timeout=30) as impatient:
        impatient.sendall(b"\xff" + bytes(8) + b"\x7f")  # all that a dialer says to a frozen listener
        assert impatient.recv(1)
    assert until(lambda: list(listener.receive())) == [("", b"")] and not caplog.text
    Dialer(sockets_of(OTHER_KEY), listener.endpoint, "stranger")
    until(lambda: list(listener.receive()) and "cluster key" in caplog.text)


def test_only_the_link_to_the_router_gives_up_on_another_key(sockets_of):
    listener = Listener(sockets_of(OTHER_KEY), "tcp://127.0.0.1:*")
    to_router = Dialer(sockets_of(router=listener.endpoint), listener.endpoint, "a")
    to_prefill = Dialer(sockets_of(), listener.endpoint, "b")
    with pytest.raises(wire.Refused, match="cluster keys differ"):
        until(lambda: [*to_prefill.receive(), *to_router.receive()])
    assert not list(to_prefill.receive())


def test_a_port_forwarder_with_no_router_behind_it_is_no_refusal(sockets_of):
    with socket.create_server(("127.0.0.1", 0)) as forwarder:
        forwarder.settimeout(30)
        endpoint = f"tcp://127.0.0.1:{forwarder.getsockname()[1]}"
        dialer = Dialer(sockets_of(router=endpoint), endpoint, "worker")
        for _ in range(8):
            forwarder.accept()[0].close()
            assert not list(dialer.receive())


def test_tcp_without_a_key_is_refused(sockets_of):
    with pytest.raises(LaunchError, match="needs --cluster-key"):
        Listener(sockets_of(None), "tcp://127.0.0.1:*")


def test_a_worker_can_name_its_own_address(sockets_of):
    listener = Listener(sockets_of(kv_host="::1" if _has_ipv6() else "127.0.0.2"), "tcp://127.0.0.1:*")
    assert host_and_port(listener.endpoint)[0] in ("::1", "127.0.0.2")
    (dialer := Dialer(sockets_of(), listener.endpoint, "worker")).send(MESSAGE)
    assert until(lambda: list(listener.receive())) == [("worker", wire.encode(MESSAGE))]
    dialer.close()


def _has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def test_a_rank_drops_and_counts_garbage_and_still_hears_a_ring(sockets_of):
    frames = malformed_frames()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        sleeper = GroupSleeper(
            sockets := sockets_of(), Listener(sockets, f"ipc://{folder}/sleeper-0"), [], lambda: 7, Counter()
        )
        other = Dialer(sockets_of(), f"ipc://{folder}/sleeper-0", "1")
        for frame in (*frames, wire.encode(wire.Wake(7))):
            other.socket.send(frame, zmq.NOBLOCK)
        until(lambda: sleeper.sleep(0.1))
    assert sleeper.counters["dropped_messages"] == len(frames)


def test_a_worker_drops_and_counts_garbage_from_its_router_and_its_prefill_worker(sockets_of, tiny):
    router, prefill = Listener(sockets_of(), "tcp://127.0.0.1:*"), Listener(sockets_of(), "tcp://127.0.0.1:*")
    flags = ("--router", router.endpoint, "--cluster-key", KEY, "--disaggregation-mode", "decode")
    frames = malformed_frames()
    with Command("worker", "--model-path", tiny, *flags) as worker:

        def heard(kind, test=lambda message: True):
            got = ((name, wire.decode(frame, wire.to_router)) for name, frame in router.receive())
            return next((name for name, each in got if isinstance(each, kind) and test(each)), None)

        name = worker.wait_until(lambda: heard(wire.Register), LAUNCH_SECONDS)
        router.send(name, wire.Heartbeat([prefill.endpoint], wire.State(serial=1), session=1, number=1))
        worker.wait_until(lambda: prefill.send(name, messages.NoSuchTransfer(0)))
        for listener in (router, prefill):
            for frame in frames:
                listener.socket.send_multipart([name.encode(), frame])
        dropped = 2 * len(frames)
        worker.wait_until(lambda: heard(wire.Report, lambda it: it.stats.counters.get("dropped_messages") == dropped))
        router.send(name, wire.Submit(Request("after", [5], 1, SamplingParams(max_new_tokens=1)), session=1, number=2))
        worker.wait_until(lambda: heard(wire.Report, lambda it: any(output.tokens for output in it.outputs)))


def test_no_socket_file_outlives_its_listener_for_long():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        settings = FleetSettings(router=f"ipc://{folder}/router")
        with closing(Sockets(settings, "alive")) as alive, closing(Sockets(settings, "new")) as new:
            alive.listen()
            for name in ("router.killed", "other.killed"):
                with socket.socket(socket.AF_UNIX) as killed:
                    killed.bind(f"{folder}/{name}")
            os.mknod(f"{folder}/router.log")
            for name in os.listdir(folder):
                os.utime(f"{folder}/{name}", (0, 0))
            new.listen()
            assert sorted(os.listdir(folder)) == ["other.killed", "router.alive", "router.log", "router.new"]
        assert sorted(os.listdir(folder)) == ["other.killed", "router.log"]
