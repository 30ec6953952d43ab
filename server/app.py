"""The FastAPI application: the routes, and the status that each kind of refusal gets."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from disagg.routing.fleet import Overloaded, Unavailable
from engine.errors import RequestError
from server.protocol.responses import HttpError, Json
from server.routes import chat, completions, control, generate, status, tokens, weights
from server.routes.openapi import describe
from server.service import Service

_REFUSALS: dict[type[Exception], Callable[[Any], HttpError]] = {
    HttpError: lambda error: error,
    RequestError: lambda error: HttpError(400, str(error), error.field),
    Overloaded: lambda error: HttpError(429, str(error) or "too many open requests", code="overloaded"),
    Unavailable: lambda error: HttpError(503, str(error) or "no worker can serve a request now"),
    HTTPException: lambda error: HttpError(error.status_code, error.detail),  # an unknown path or method
    ClientDisconnect: lambda error: HttpError(400, "the request body was cut short"),
    Exception: lambda error: HttpError(500, "an internal error; the router's log has it, under the X-Request-Id"),
}

_own_routes = APIRouter()
ROUTERS = [*(module.routes for module in (status, chat, completions, generate, tokens, control, weights)), _own_routes]
_description = cache(lambda: describe(ROUTERS))


@_own_routes.get("/openapi.json", include_in_schema=False)
async def openapi() -> Response:
    """Gives the schema of every request."""
    return Json(await asyncio.to_thread(_description))


def create_app(service: Service) -> FastAPI:
    """It checks no key: serve it only behind a Gate."""
    app = FastAPI(title="Baton", openapi_url=None)
    app.state.service = service
    for routes in ROUTERS:
        app.include_router(routes)
    for kind in _REFUSALS:
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    translate = next(translate for kind, translate in _REFUSALS.items() if isinstance(error, kind))
    response = translate(error).response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
