"""The FastAPI application: the routes, and the status that each kind of refusal gets."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disagg.router import Overloaded, Unavailable
from engine.errors import RequestError
from server.responses import HttpError
from server.routes import chat, completions, generate, status, tokens
from server.service import Service

_REFUSALS: dict[type[Exception], Callable[[Any], HttpError]] = {
    HttpError: lambda error: error,
    RequestError: lambda error: HttpError(400, str(error), error.field),
    Overloaded: lambda error: HttpError(429, str(error) or "too many open requests", code="overloaded"),
    Unavailable: lambda error: HttpError(503, str(error) or "no worker can serve a request now"),
    HTTPException: lambda error: HttpError(error.status_code, error.detail),  # an unknown path or method
    ClientDisconnect: lambda error: HttpError(400, "the request body was cut short"),
}


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Baton", openapi_url=None)
    app.state.service = service
    for module in (chat, completions, generate, tokens, status):
        app.include_router(module.routes)
    for kind in _REFUSALS:
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    translate = next(translate for kind, translate in _REFUSALS.items() if isinstance(error, kind))
    response = translate(error).response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
