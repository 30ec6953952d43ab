"""Authenticates and encrypts TCP links with ZMQ's CURVE, under key pairs that follow from the cluster key."""

import hashlib
import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_POLLIN = int(zmq.POLLIN)
_monitors = count()  # ZMQ frees a closed socket's address only later


class Curve:
    """Every listener has one pair and every dialer another. Each side accepts only the other's."""

    def __init__(self, context: zmq.Context[Any], cluster_key: str) -> None:
        # A slow hash, since anyone who records a handshake can test guesses against it.
        seed = hashlib.scrypt(cluster_key.encode(), salt=b"baton cluster key", n=1 << 14, r=8, p=1, dklen=64)
        self._listener_secret, self._dialer_secret = z85.encode(seed[:32]), z85.encode(seed[32:])
        # Through a shadow, `context.destroy()` does not close this socket under its thread, but tells it to end.
        requests: zmq.Socket[bytes] = zmq.Context.shadow(context.underlying).socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._vet_dialers, args=(requests,), name="curve", daemon=True).start()

    def secure_listener(self, listener: zmq.Socket[bytes]) -> None:
        listener.zap_domain = b"baton"
        listener.curve_secretkey = self._listener_secret
        listener.curve_server = True

    def secure_dialer(self, dialer: zmq.Socket[bytes]) -> None:
        dialer.curve_secretkey = self._dialer_secret
        dialer.curve_publickey = zmq.curve_public(self._dialer_secret)
        dialer.curve_serverkey = zmq.curve_public(self._listener_secret)

    def _vet_dialers(self, requests: zmq.Socket[bytes]) -> None:
        """Answers ZMQ's authentication protocol, ZAP. With nobody to ask, a listener would take any dialer's pair."""
        known = z85.decode(zmq.curve_public(self._dialer_secret))
        with suppress(zmq.ContextTerminated), requests:
            while True:
                version, id, *_, public_key = requests.recv_multipart()
                status = b"200" if hmac.compare_digest(public_key, known) else b"400"
                requests.send_multipart([version, id, status, b"", b"", b""])


class Handshakes:
    """How a socket's handshakes end. ZMQ itself only drops the connection and tries again."""

    def __init__(self, watched: zmq.Socket[bytes]) -> None:
        address = f"inproc://handshakes-{next(_monitors)}"
        self.apart_since: float | None = time.monotonic()  # for a dialer; None while it is connected
        watched.monitor(address, _FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._events = watched.context.socket(zmq.PAIR)
        self._events.set_hwm(0)  # a full queue would block ZMQ's thread; each `receive` empties it
        self._events.connect(address)

    def outcomes(self) -> Iterator[bool]:
        """Whether each one since the last call succeeded."""
        while self._events.getsockopt(zmq.EVENTS) & _POLLIN:
            event = recv_monitor_message(self._events)["event"]
            succeeded = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.apart_since = None if succeeded else self.apart_since or time.monotonic()
            if event != zmq.EVENT_DISCONNECTED:
                yield succeeded

    def close(self) -> None:
        self._events.close()
