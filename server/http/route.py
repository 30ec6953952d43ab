"""A route is declared in one place: its router gives its role, and its `body` parameter what it reads."""

from collections.abc import Callable, Coroutine
from enum import StrEnum
from typing import Any, TypeVar, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from server.http.body import read_body
from server.http.responses import Error
from server.protocol.body import Body
from server.service import Service

T = TypeVar("T")


class Role(StrEnum):
    OPEN = "open"  # needs no key, and is not counted as work
    CLIENT = "client"
    GENERATION = "generation"  # a client's, which also needs a place in the queue
    ADMIN = "admin"


class Route(APIRoute):
    """FastAPI describes the body, but `read_body` reads it: within limits, and naming the field at fault."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.role = role = Role(options["tags"][0])
        self.shape: type[Body] | None = get_type_hints(endpoint).get("body")
        fields = self.shape.model_fields.values() if self.shape else ()
        self._needs_body = role != Role.ADMIN or any(field.is_required() for field in fields)
        described: dict[str, Any] = {"requestBody": {"required": self._needs_body}} if self.shape else {}
        if role != Role.OPEN:  # the empty choice is a server without keys
            described["security"] = [{"adminKey" if role == Role.ADMIN else "apiKey": []}, {}]
        if role == Role.GENERATION:
            described["responses"] = {"200": {"content": {"text/event-stream": {}}}}
        options["openapi_extra"] = described
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.answer

    async def answer(self, request: Request) -> Any:
        body = {"body": await self.read(request, self.shape)} if self.shape else {}
        return await self.endpoint(request, **request.path_params, **body)

    async def read(self, request: Request, shape: type[Body]) -> Body:
        return await read_body(request, shape) if self._needs_body or _has_body(request) else shape()


def _has_body(request: Request) -> bool:
    return request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers


def routes_for(role: Role, kind: type[Route] = Route, error: type[Body] = Error) -> APIRouter:
    refusal = {"model": error, "description": "A refusal, which names the field at fault"}
    return APIRouter(route_class=kind, tags=[role], responses={"default": refusal})


def service_of(request: Request) -> Service:
    return request.app.state.service


async def offloaded(request: Request, work: Callable[[], T]) -> T:
    """Do work that grows with the request's body."""
    return await service_of(request).model.offload(request.state.exchange.body_bytes, work)
