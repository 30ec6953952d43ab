"""Admin routes that pause, continue, abort, flush, drain and change roles."""

from typing import Any, Literal

from fastapi import Request, Response

from disagg.routing.router import Router
from disagg.weights.errors import UpdateFailed
from engine.errors import RequestError
from engine.settings import Role as WorkerRole
from server.http.responses import HEADERS, HttpError, Json, refusal_of
from server.http.route import Role, Route, routes_for, service_of
from server.protocol.body import Body, Name


class Outcome(Route):
    """Answers as SGLang does, with `success` and `message`, and adds the version that is served afterwards."""

    async def answer(self, request: Request) -> Response:
        try:
            status, content = 200, await super().answer(request)
        except (UpdateFailed, RequestError, HttpError) as error:
            refusal = refusal_of(error)
            status, content = refusal.status, {"message": str(error), **refusal.envelope()}
        version = service_of(request).fleet.weight_version
        message = f"{content['message']}; serving weight version {version}"
        content = {"success": status == 200, **content, "message": message, "weight_version": version}
        return Json(content, status, HEADERS.get(status))


routes = routes_for(Role.ADMIN, Outcome)


class PauseRequest(Body):
    mode: Literal["abort", "retract", "in_place"] | None = None


class ContinueRequest(Body):
    harmless = frozenset({"torch_empty_cache"})


class AbortRequest(Body):
    harmless = frozenset({"abort_message"})

    rid: Name | None = None
    abort_all: bool | None = None


class DrainRequest(Body):
    id: Name


class RoleRequest(DrainRequest):
    role: WorkerRole


@routes.post("/pause_generation")
async def pause_generation(request: Request, body: PauseRequest) -> dict[str, Any]:
    """Pauses every worker."""
    await service_of(request).updater.pause(body.mode or "abort")
    return {"message": "generation is paused", "status": "ok"}


@routes.post("/continue_generation")
async def continue_generation(request: Request, body: ContinueRequest) -> dict[str, Any]:
    """Ends all pauses, and the open update."""
    try:
        await service_of(request).updater.resume()
    except UpdateFailed as error:
        state = "is still paused" if service_of(request).fleet.paused else "continues"
        raise type(error)(f"{error}; generation {state}") from None
    return {"message": "generation continues", "status": "ok"}


@routes.post("/abort_request")
async def abort_request(request: Request, body: AbortRequest) -> dict[str, Any]:
    """Ends the request `rid`, or all with `abort_all`."""
    router = service_of(request).router
    if body.abort_all:
        await router.abort("all")
        return {"message": "every request has ended"}
    if not body.rid:
        raise RequestError("rid", "or abort_all is required")
    await router.abort("id", body.rid)
    return {"message": f"request {body.rid} has ended"}


@routes.get("/flush_cache")
@routes.post("/flush_cache")
async def flush_cache(request: Request) -> dict[str, Any]:
    """Forgets the cached prefixes."""
    router = service_of(request).router
    await router.call(router.fleet.control.flush())
    return {"message": "the cache is flushed"}


@routes.post("/drain_worker")
async def drain_worker(request: Request, body: DrainRequest) -> dict[str, Any]:
    """Takes the worker `id` out of service."""
    router = _router_of_worker(request, body.id)
    await router.call(router.fleet.control.drain(body.id), overtakes=True)
    return {"message": f"worker {body.id} is draining"}


@routes.post("/undrain_worker")
async def undrain_worker(request: Request, body: DrainRequest) -> dict[str, Any]:
    """Puts the worker `id` back in service."""
    router = _router_of_worker(request, body.id)
    await router.call(router.fleet.control.undrain(body.id))
    return {"message": f"worker {body.id} is not drained"}


@routes.post("/set_worker_role")
async def set_worker_role(request: Request, body: RoleRequest) -> dict[str, Any]:
    """Gives the worker `id` another `role`: `prefill`, `decode`, or `"null"` for both."""
    router = _router_of_worker(request, body.id)
    await router.call(router.fleet.control.set_role(body.id, body.role))
    return {"message": f"worker {body.id} has the role {body.role}"}


def _router_of_worker(request: Request, worker: str) -> Router:
    router = service_of(request).router
    if not (router.fleet.membership.ranks_of(worker) or worker in router.fleet.control.state.drained):
        raise HttpError(404, f"there is no worker {worker}", "id")
    return router
