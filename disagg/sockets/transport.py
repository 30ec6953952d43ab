"""ZMQ sockets that never block and never drop a message silently. Those over TCP need the cluster key."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq

from disagg import wire
from disagg.sockets.addresses import (
    bindable,
    facing,
    greets,
    host_and_port,
    refuse_if_taken,
    remove_socket_file,
    sweep_socket_files,
    tcp_endpoint,
)
from disagg.sockets.curve import Curve, Handshakes
from disagg.sockets.lookup import Lookup
from engine.errors import LaunchError
from engine.settings import FleetSettings

log = logging.getLogger(__name__)

QUEUE_MESSAGES = 1 << 16  # for each peer and direction; pages are also bounded, in bytes, by credit
_LONGEST_FRAME = 1 << 30
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)  # arithmetic on enums would cost more than a send
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_WARNING_SECONDS = 10.0
_MOST_REJECTIONS = 3  # in a row; one may only mean that the router stopped in the middle of a handshake
_CONNECT_SECONDS = 2  # then a new attempt; TCP's own retries back off to a minute
_REDIAL_MILLISECONDS = 400  # the longest pause between attempts
_FAREWELL_MILLISECONDS = 200
_LOOKUP_POLL_SECONDS = 0.01


class AddressInUse(LaunchError):
    pass


class Sockets:
    """All those of one process. Peers know a rank by its `name`."""

    def __init__(self, settings: FleetSettings, name: str = "") -> None:
        self.settings, self.name = settings, name
        self.context: zmq.Context[Any] = zmq.Context()
        self.open: list[zmq.Socket[bytes]] = []
        self._curve: Curve | None = None  # made for the first TCP socket
        self._routers = settings.router.split(",") if settings.router else []
        self._lookup: Lookup | None = None  # made when a rank first asks

    def routers(self) -> list[str]:
        self._lookup = self._lookup or Lookup(self._routers)
        return list(self._lookup.endpoints())

    def router_at(self, endpoint: str) -> str | None:
        """As the user named it."""
        if endpoint in self._routers:
            return endpoint
        return self._lookup.endpoints().get(endpoint) if self._lookup else None

    def facing_routers(self) -> str | None:
        """This host's address, if any router is reached over TCP. It waits until one of their names is known."""
        if all(each.startswith("ipc://") for each in self._routers):
            return None
        if self.settings.kv_host:
            return self.settings.kv_host
        while not (found := [each for each in self.routers() if each.startswith("tcp://")]):
            time.sleep(_LOOKUP_POLL_SECONDS)
        return facing(host_and_port(found[0])[0])

    def dial(self, endpoint: str) -> "Dialer":
        return Dialer(self, endpoint, self.name)

    def listen(self, suffix: str = "") -> "Listener":
        """For other ranks: in the first router's folder, or on the address that faces the routers."""
        if not (host := self.facing_routers()):
            sweep_socket_files(prefix := f"{self._routers[0]}.")  # each rank has a new name, so none replaces another's
            return Listener(self, f"{prefix}{self.name}{suffix}")
        port = 0 if suffix else self.settings.kv_port
        if port and host in ("0.0.0.0", "::"):  # all would have one endpoint, and each take it for its own
            raise LaunchError(f"--kv-host {host} is no address that other workers can dial; leave it out, or give one")
        try:
            return Listener(self, tcp_endpoint(host, str(port or "*")))
        except AddressInUse:
            raise LaunchError(f"port {port} is in use on {host}; choose another with --kv-port") from None

    def wait(self, seconds: float) -> None:
        """Until one has a message, or the time is up."""
        zmq.select(self.open, [], [], seconds)

    def curve_for(self, endpoint: str) -> Curve | None:
        if endpoint.startswith("ipc://"):
            return None
        if not self.settings.cluster_key:
            raise LaunchError(f"{endpoint} needs --cluster-key or --cluster-key-file, the same on every host")
        self._curve = self._curve or Curve(self.context, self.settings.cluster_key)
        return self._curve

    def close(self) -> None:
        if self._lookup:
            self._lookup.close()
        for each in self.open:
            if not each.closed and each.type == zmq.ROUTER:
                remove_socket_file(each.getsockopt_string(zmq.LAST_ENDPOINT))
        self.context.destroy()


class _Socket:
    def __init__(self, sockets: Sockets, kind: int) -> None:
        self.socket = sockets.context.socket(kind)
        self.socket.set_hwm(QUEUE_MESSAGES)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.MAXMSGSIZE, _LONGEST_FRAME)
        self._settings, self._open = sockets.settings, sockets.open
        self._open.append(self.socket)
        self._handshakes: Handshakes | None = None

    def close(self, linger: int = 0) -> None:
        if self._handshakes:
            self.socket.disable_monitor()
            self._handshakes.close()
        self._open.remove(self.socket)
        self.socket.close(linger)

    def _limit_silence(self) -> None:
        """Have the kernel end a TCP connection whose other end has vanished.

        Left alone, it would retransmit ever more rarely for a quarter of an hour, and keep an idle one for ever. ZMQ's
        own heartbeats will not do: they time out behind a large message, and can abort a process whose queue is full.
        """
        timeout = min(self._settings.worker_timeout, 3600)  # the kernel refuses much more
        self.socket.setsockopt(zmq.TCP_MAXRT, int(1000 * timeout))
        self.socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        for option in (zmq.TCP_KEEPALIVE_IDLE, zmq.TCP_KEEPALIVE_INTVL):
            self.socket.setsockopt(option, max(1, int(timeout / 4)))

    def _incoming(self) -> Iterator[list[zmq.Frame]]:
        while self.socket.getsockopt(_EVENTS) & _POLLIN:
            frames = [self.socket.recv(_NOBLOCK, copy=False)]
            while frames[-1].more:
                frames.append(self.socket.recv(_NOBLOCK, copy=False))
            yield frames

    def _send(self, *frames: bytes | memoryview) -> bool:
        try:
            for frame in frames[:-1]:
                self.socket.send(frame, _MORE)
            self.socket.send(frames[-1], _NOBLOCK, copy=False)  # small frames are copied all the same
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True


class Listener(_Socket):
    def __init__(self, sockets: Sockets, endpoint: str) -> None:
        """`tcp://HOST:*` is a free port on the address of ours that faces HOST."""
        curve = sockets.curve_for(endpoint)
        super().__init__(sockets, zmq.ROUTER)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._next_warning = 0.0
        try:
            if curve:
                curve.secure_listener(self.socket)
                self._limit_silence()
                self._handshakes = Handshakes(self.socket)
                address = bindable(endpoint, self._settings.kv_host)
                self.socket.setsockopt(zmq.IPV6, "[" in address)
                self.socket.bind(address)
            else:
                refuse_if_taken(endpoint)
                self.socket.bind(endpoint)
        except (zmq.ZMQError, OSError) as error:
            self.close()
            reason = error.strerror if isinstance(error, OSError) else zmq.strerror(error.errno or 0)
            kind = AddressInUse if error.errno == zmq.EADDRINUSE else LaunchError
            raise kind(f"cannot listen on {endpoint}: {reason}") from None
        self.endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self) -> Iterator[tuple[str, bytes]]:
        """Each sender and frame. A failed handshake is an empty frame from nobody, to be counted as garbage."""
        for outcome in self._handshakes.outcomes() if self._handshakes else ():
            if outcome == "refused":  # while this process was frozen, even those with the key have hung up
                self._warn()
            if outcome != "succeeded":
                yield "", b""
        for peer, frame, *_ in self._incoming():
            name = peer.bytes.decode("latin-1")
            # ZMQ renames a connection that its peer has replaced. What is left in it must not make a second member.
            yield ("", b"") if name.startswith("\0") else (name, frame.bytes)

    def send(self, peer: str, message: wire.Message | wire.Refused, payload: memoryview | None = None) -> bool:
        """False if the peer has gone, or has stopped reading."""
        frames = (peer.encode("latin-1"), wire.encode(message))
        return self._send(*frames) if payload is None else self._send(*frames, payload)

    def _warn(self) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("refused a connection to %s: it did not prove that it has the cluster key", self.endpoint)


class Dialer(_Socket):
    def __init__(self, sockets: Sockets, endpoint: str, name: str) -> None:
        curve = sockets.curve_for(endpoint)
        super().__init__(sockets, zmq.DEALER)
        self.socket.setsockopt(zmq.ROUTING_ID, name.encode())
        self._endpoint, self._router = endpoint, sockets.router_at(endpoint)
        self._rejections = 0
        self.is_cut_off = False
        if curve:
            curve.secure_dialer(self.socket)
            self._limit_silence()
            self.socket.setsockopt(zmq.IPV6, "[" in endpoint)
            self.socket.setsockopt(zmq.CONNECT_TIMEOUT, 1000 * _CONNECT_SECONDS)
            self.socket.setsockopt(zmq.RECONNECT_IVL_MAX, _REDIAL_MILLISECONDS)
            self._handshakes = Handshakes(self.socket)
        try:
            self.socket.connect(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise LaunchError(f"cannot dial {endpoint}: {zmq.strerror(error.errno or 0)}") from None

    def receive(self) -> Iterator[tuple[bytes, memoryview]]:
        """Each message, and its payload. Raises wire.Refused if the peer is a router and has another key."""
        if self._handshakes:
            outcomes = list(self._handshakes.outcomes())
            if outcomes and self._router:  # any other peer is just out of reach
                self._note_handshake(outcomes[-1] == "succeeded")
            self._note_reach(self._handshakes.apart_since)
        for frame, *payload in self._incoming():
            yield frame.bytes, payload[0].buffer if payload else memoryview(b"")

    def send(self, message: wire.Message) -> bool:
        """False if the queue is full."""
        return self._send(wire.encode(message))

    def redial(self) -> None:
        with suppress(zmq.ZMQError):  # ZMQ forgets an endpoint that broke its protocol
            self.socket.disconnect(self._endpoint)
        self.socket.connect(self._endpoint)

    def leave(self, farewell: wire.Message) -> None:
        self.send(farewell)
        self.close(_FAREWELL_MILLISECONDS)

    def _note_reach(self, apart_since: float | None) -> None:
        was_cut_off = self.is_cut_off
        self.is_cut_off = apart_since is not None and time.monotonic() - apart_since > _CONNECT_SECONDS
        if self.is_cut_off and not was_cut_off:
            log.warning("cannot reach %s; still trying", self._endpoint)
        elif was_cut_off and not self.is_cut_off:
            log.info("reached %s", self._endpoint)

    def _note_handshake(self, succeeded: bool) -> None:
        host, port = host_and_port(self._endpoint)
        self._rejections = self._rejections + 1 if not succeeded and greets(host, int(port)) else 0
        if self._rejections >= _MOST_REJECTIONS:
            raise wire.Refused(f"the router at {self._router} refused this worker: their cluster keys differ")
