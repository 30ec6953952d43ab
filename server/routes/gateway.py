"""The list of engines that SGLang's router keeps. A fleet lists only itself, so trainers need no other router."""

from typing import Any

from fastapi import Request

from engine.errors import RequestError
from server.http.route import Role, routes_for
from server.protocol.body import Body, Name
from server.routes.control import Outcome

routes = routes_for(Role.ADMIN, Outcome)


class EngineRequest(Body):
    lacking = {"worker_type": ("regular",)}

    url: Name


@routes.get("/workers")
async def engines(request: Request) -> dict[str, Any]:
    """Lists the fleet as one engine, at the address that was dialed. `/server_info` has its workers."""
    return {"message": "the fleet is one engine", "workers": [{"id": "fleet", "url": _dialed(request)}]}


@routes.post("/workers")
async def add_engine(request: Request, body: EngineRequest) -> dict[str, Any]:
    """Takes that engine's `url`, which slime registers, and refuses any other."""
    if body.url.rstrip("/") != _dialed(request):
        raise RequestError("url", f"must be {_dialed(request)}: a fleet routes to no other engine")
    return await engines(request)


def _dialed(request: Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc}"
