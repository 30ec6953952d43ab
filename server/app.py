"""The FastAPI application: every route, and their description."""

import asyncio
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from engine.errors import suggestion
from server.http.responses import REFUSALS, HttpError, Json, refusal_of
from server.http.route import Role, Route, routes_for
from server.routes import (
    adapters,
    chat,
    completions,
    control,
    gateway,
    generate,
    memory,
    status,
    tokens,
    vllm,
    vllm_control,
    weights,
)
from server.routes.messages import route as messages
from server.routes.responses import route as responses
from server.service import Service

_PATH_CHARACTERS = 64  # of an unknown path, that are compared and repeated

_own = routes_for(Role.CLIENT)


@_own.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    """Gives the schema of every request."""
    return Json(await asyncio.to_thread(description))


_MODULES = (
    status,
    chat,
    responses,
    messages,
    completions,
    generate,
    vllm,
    tokens,
    control,
    vllm_control,
    gateway,
    weights,
    memory,
    adapters,
)
_ROUTERS = (
    status.probes,
    *(module.routes for module in _MODULES),
    responses.stored_routes,
    messages.counting_routes,
    weights.bucket_routes,
    weights.upload_routes,
    _own,
)
ROUTES = [route for router in _ROUTERS for route in router.routes if isinstance(route, Route)]


@cache
def description() -> dict[str, Any]:
    found = get_openapi(title="Baton", version=version("baton-serve"), routes=ROUTES)
    bearer = {"type": "http", "scheme": "bearer"}
    found["components"]["securitySchemes"] = {"apiKey": bearer, "adminKey": bearer}
    return found


_EXACT = {(method, each.path): each for each in ROUTES if not each.param_convertors for method in each.methods or ()}


class _App(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's layers are an eighth of a short request's cost, so they get only paths that need matching."""
        if not (route := _EXACT.get((scope["method"], scope["path"]))):
            return await super().__call__(scope, receive, send)
        scope["app"], request = self, Request(scope, receive)
        try:
            response = await route.answer(request)
            await response(scope, receive, send)
        except Exception as error:
            if scope["state"]["exchange"].status:  # the response has begun
                raise
            await (refusal := refusal_of(error, scope["path"])).response()(scope, receive, send)
            if refusal.status == 500:  # for its traceback
                raise
        return None


def create_app(service: Service) -> FastAPI:
    """It checks no key: serve it only behind a Gate."""
    app = _App(routes=list(ROUTES), openapi_url=None, exception_handlers=dict.fromkeys(REFUSALS, _refuse))
    app.state.service = service
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        return _unknown_route(path).response()
    if isinstance(error, HTTPException) and error.status_code == 405:
        return _wrong_method(request.method, request.scope["route"].path_format)
    return refusal_of(error, path).response()


def _wrong_method(method: str, path: str) -> Response:
    """Starlette would name only the methods of the path's first route."""
    allowed = ", ".join(sorted(name for each in ROUTES if each.path_format == path for name in each.methods or ()))
    response = refusal_of(HttpError(405, f"the route {path} takes {allowed}, not {method}"), path).response()
    response.headers["Allow"] = allowed
    return response


def _unknown_route(path: str) -> HttpError:
    """In the shape of the nearest route's API, which is most likely the one that the client speaks."""
    path = path[:_PATH_CHARACTERS]
    known = [route.path_format for route in ROUTES]
    kin = [each for each in known if each.split("/")[:3] == path.split("/")[:3]]  # an id's letters would mislead
    # A browser asks for "/", which resembles only the shortest route, and that one releases the fleet's memory.
    nearest = "/v1/models" if path == "/" else suggestion(path, kin or known, cutoff=0) or ""
    message = f"there is no route {path!r}; the nearest is {nearest}, and /openapi.json lists them all"
    return refusal_of(HttpError(404, message, code="unknown_url"), nearest)
