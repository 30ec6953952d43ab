"""The FastAPI application: every route, and their description."""

import asyncio
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi

from server.http.responses import REFUSALS, Json, refusal_of
from server.http.route import Role, Route, routes_for
from server.routes import chat, completions, control, generate, status, tokens, weights
from server.service import Service

_own = routes_for(Role.CLIENT)


@_own.get("/openapi.json", include_in_schema=False)
async def openapi(request: Request) -> Response:
    """Gives the schema of every request."""
    return Json(await asyncio.to_thread(description))


_MODULES = (status, chat, completions, generate, tokens, control, weights)
_ROUTERS = (status.probes, *(module.routes for module in _MODULES), weights.bucket_routes, _own)
ROUTES = [route for router in _ROUTERS for route in router.routes if isinstance(route, Route)]


@cache
def description() -> dict[str, Any]:
    found = get_openapi(title="Baton", version=version("baton-serve"), routes=ROUTES)
    bearer = {"type": "http", "scheme": "bearer"}
    found["components"]["securitySchemes"] = {"apiKey": bearer, "adminKey": bearer}
    return found


def create_app(service: Service) -> FastAPI:
    """It checks no key: serve it only behind a Gate."""
    app = FastAPI(routes=list(ROUTES), openapi_url=None, exception_handlers=dict.fromkeys(REFUSALS, _refuse))
    app.state.service = service
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    response = refusal_of(error).response()
    if response.status_code == 405:  # Starlette would name only the methods of the path's first route
        routes = [each for each in ROUTES if each.path == request.scope["route"].path]
        response.headers["Allow"] = ", ".join(sorted(method for each in routes for method in each.methods or ()))
    return response
