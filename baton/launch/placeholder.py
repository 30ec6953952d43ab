"""Answers 503 on the HTTP port while the model downloads and the front end loads, so that no probe hangs."""

import json
import select
import socket
import ssl
import threading
import time
from contextlib import suppress

_ERROR = {"message": "the server is still starting", "type": "server_error", "param": None, "code": None}
_BODY = json.dumps({"error": _ERROR}).encode()
_RESPONSE = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"retry-after: 1\r\nconnection: close\r\n\r\n%b" % (len(_BODY), _BODY)
)
_CLIENT_SECONDS = 2.0
_MOST_CLIENTS = 256  # more wait in the listener's backlog


class Placeholder:
    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self.tls = tls
        self._listener = listener
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="placeholder", daemon=True)
        listener.setblocking(False)
        self._thread.start()

    def hand_over(self) -> socket.socket:
        self._stopping = True
        self._thread.join()
        return self._listener

    def _serve(self) -> None:
        while not self._stopping:
            listeners = [self._listener] if threading.active_count() < _MOST_CLIENTS else []
            if select.select(listeners, [], [], 0.02)[0]:
                with suppress(OSError):
                    threading.Thread(target=_answer, args=(self._listener.accept()[0], self.tls), daemon=True).start()


def _answer(plain: socket.socket, tls: ssl.SSLContext | None) -> None:
    deadline = time.monotonic() + _CLIENT_SECONDS
    plain.settimeout(_CLIENT_SECONDS)  # for a handshake as a whole, too
    with plain, suppress(OSError), tls.wrap_socket(plain, server_side=True) if tls else plain as client:
        client.recv(1 << 16)
        client.sendall(_RESPONSE)
        client.shutdown(socket.SHUT_WR)
        while client.recv(1 << 16) and time.monotonic() < deadline:
            pass  # closing with bytes unread would reset the connection, and the answer with it
