"""Authenticates and encrypts TCP links with ZMQ's CURVE, under key pairs that follow from the cluster key."""

import hashlib
import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, Literal

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

Outcome = Literal["succeeded", "refused", "cut short"]  # the last, if the peer hung up or fell silent

_OUTCOMES: dict[int, Outcome] = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: "succeeded",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "refused",
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "refused",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "cut short",
}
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
        watched.monitor(address, sum(_OUTCOMES) | zmq.EVENT_DISCONNECTED)
        self._events = watched.context.socket(zmq.PAIR)
        self._events.set_hwm(0)  # a full queue would block ZMQ's thread; each `receive` empties it
        self._events.connect(address)

    def outcomes(self) -> Iterator[Outcome]:
        """Of those since the last call."""
        while self._events.getsockopt(zmq.EVENTS) & _POLLIN:
            outcome = _OUTCOMES.get(recv_monitor_message(self._events)["event"])
            self.apart_since = None if outcome == "succeeded" else self.apart_since or time.monotonic()
            if outcome:
                yield outcome

    def close(self) -> None:
        self._events.close()
