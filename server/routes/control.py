"""Admin routes that pause, continue, abort, flush and drain."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Request, Response

from disagg.routing.fleet import ABORTED
from disagg.routing.updater import Updater
from disagg.weights.errors import UpdateFailed
from engine.errors import RequestError
from server.protocol.body import Body, Name, read_body
from server.protocol.responses import HttpError, Json
from server.service import service_of

routes = APIRouter()

B = TypeVar("B", bound=Body)


def updater_of(request: Request) -> Updater:
    return request.app.state.updater


async def read_optional_body(request: Request, shape: type[B]) -> B:
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    return await read_body(request, shape) if has_body else shape()


def outcome(handler: Callable[[Request], Awaitable[dict[str, Any]]]) -> Callable[[Request], Awaitable[Response]]:
    """Answers as SGLang does, with `success` and `message`, and adds the version that is served afterwards."""

    async def route(request: Request) -> Response:
        try:
            status, content = 200, await handler(request)
        except (UpdateFailed, RequestError, HttpError) as error:
            field = error.field if isinstance(error, RequestError) else None
            refusal = error if isinstance(error, HttpError) else HttpError(400, str(error), field)
            status, content = refusal.status, {"message": str(error), **refusal.envelope()}
        version = service_of(request).fleet.weight_version
        message = f"{content['message']}; serving weight version {version}"
        return Json({"success": status == 200, **content, "message": message, "weight_version": version}, status)

    route.__doc__ = handler.__doc__
    return route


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


@routes.post("/pause_generation")
@outcome
async def pause_generation(request: Request) -> dict[str, Any]:
    """Pauses every worker."""
    await updater_of(request).pause((await read_optional_body(request, PauseRequest)).mode or "abort")
    return {"message": "generation is paused", "status": "ok"}


@routes.post("/continue_generation")
@outcome
async def continue_generation(request: Request) -> dict[str, Any]:
    """Ends all pauses, and the open update."""
    await read_optional_body(request, ContinueRequest)
    try:
        await updater_of(request).resume()
    except UpdateFailed as error:
        state = "is still paused" if service_of(request).fleet.paused else "continues"
        raise UpdateFailed(f"{error}; generation {state}") from None
    return {"message": "generation continues", "status": "ok"}


@routes.post("/abort_request")
@outcome
async def abort_request(request: Request) -> dict[str, Any]:
    """Ends the request `rid`, or all with `abort_all`."""
    fleet, body = service_of(request).fleet, await read_optional_body(request, AbortRequest)
    if body.abort_all:
        fleet.end_all(ABORTED)
        return {"message": "every request has ended"}
    if not body.rid:
        raise RequestError("rid", "or abort_all is required")
    fleet.abort(body.rid)
    return {"message": f"request {body.rid} has ended"}


@routes.api_route("/flush_cache", methods=["GET", "POST"])
@outcome
async def flush_cache(request: Request) -> dict[str, Any]:
    """Forgets the cached prefixes."""
    router = service_of(request).router
    await router.call(router.fleet.control.flush())
    return {"message": "the cache is flushed"}


@routes.post("/drain_worker")
@outcome
async def drain_worker(request: Request) -> dict[str, Any]:
    """Takes the worker `id` out of service."""
    body = await read_body(request, DrainRequest)
    if not service_of(request).fleet.drain(body.id):
        raise HttpError(404, f"there is no worker {body.id}", "id")
    return {"message": f"worker {body.id} is draining"}
