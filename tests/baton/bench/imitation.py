"""An OpenAI-compatible server whose habits a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 30


def event(value):
    return b"data: %s\n\n" % json.dumps(value).encode()


def usual(body):
    """One token in each chunk, and usage at the end."""
    choice = {"delta": {"content": " ok"}} if "messages" in body else {"text": " ok"}
    ids = {"token_ids": [7]} if body.get("return_token_ids") else {}
    for _ in range(body["max_tokens"]):
        yield event({"choices": [choice | ids]})
    yield event({"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": body["max_tokens"]}})
    yield b"data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._whole(200, {"data": [{"id": "imitation"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        if isinstance(answer := self.server.answer(body), tuple):
            return self._whole(answer[0], {"error": {"message": answer[1]}})
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        with suppress(ConnectionError):
            for data in answer:
                if data == "hang":
                    self.server.closing.wait(PATIENCE)
                if data in ("hang", "drop"):
                    return None
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        return None

    def _whole(self, status, value):
        data = json.dumps(value).encode()
        self._head(status, {"Content-Type": "application/json", "Content-Length": len(data)})
        self.wfile.write(data)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    @property
    def bodies(self):
        return [body for _, _, body in self.seen]


@contextmanager
def imitation(answer=usual):
    """`answer(body)` gives a status and a message, or a stream's pieces: bytes, "hang" or "drop"."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.seen, server.closing = answer, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
