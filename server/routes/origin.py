"""All that a router would otherwise draw or read from a clock for a request: its ids, its seeds and its time.

They follow from a nonce and a second, which every event's id holds. So any router can make the same reply again.
"""

import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, Protocol

import msgspec
from starlette.requests import Request
from xxhash import xxh32

from engine.errors import RequestError
from server.generation.sampling import TokenizedRequest
from server.protocol.body import Body
from server.routes.event_ids import HEADER, NONCE_BYTES, EventId


class ChatFields(Protocol):
    seed: int | None
    chat_template_kwargs: dict[str, Any] | None


@dataclass(frozen=True)
class Origin:
    body: Body
    is_streamed: bool
    nonce: bytes
    created: int
    resumes: EventId | None = None  # the last event that the client has

    @classmethod
    def of(cls, request: Request, body: Body, stream: bool | None) -> "Origin":
        if not (header := request.headers.get(HEADER)):
            return cls(body, bool(stream), secrets.token_bytes(NONCE_BYTES), int(time.time()))
        if not stream:
            raise RequestError(HEADER, "needs stream to be true")
        last = EventId.parse(header)
        return cls(body, True, last.nonce, last.created, last)

    def id(self, purpose: str = "") -> str:
        return blake2b(purpose.encode(), digest_size=16, key=self.nonce).hexdigest()

    def seed(self, given: int | None, prompt: int = 0) -> int:
        """One that is drawn has 53 bits, to survive a client that holds numbers as doubles."""
        return int(self.id(f"seed {prompt}"), 16) >> 75 if given is None else given

    def pin(self, body: ChatFields) -> None:
        """Give a conversation its seed, and the time that its template reads."""
        variables = body.chat_template_kwargs or {}
        if variables.get("strftime_now") is None:
            now = datetime.fromtimestamp(self.created, UTC).isoformat()
            body.chat_template_kwargs = variables | {"strftime_now": now}
        body.seed = self.seed(body.seed)

    def fingerprint(self, reqs: list[TokenizedRequest], wording: object) -> int:
        """Of the request, however its JSON was laid out, and of what this router's template and defaults made of it."""
        fields = self.body.model_dump(exclude_defaults=True, warnings=False)
        digest = xxh32(msgspec.json.encode([fields, wording], order="sorted"))
        digest.update(msgspec.json.encode([reqs[0].params, [req.prompt for req in reqs if not req.params.choice]]))
        return digest.intdigest()
