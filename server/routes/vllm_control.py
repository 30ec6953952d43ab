"""vLLM's names for pausing, flushing and updating, as prime-rl and SkyRL call them."""

from typing import Annotated, Any

from fastapi import Request
from pydantic import Field

from engine.errors import RequestError
from server.http.route import Role, routes_for, service_of
from server.protocol.body import Body
from server.routes.control import Outcome, continue_generation, flush_cache

routes = routes_for(Role.ADMIN, Outcome)


class ResetRequest(Body):
    reset_running_requests: bool | None = None  # SkyRL's place for it; vLLM's is the query


class FolderRequest(Body):
    weight_dir: Annotated[str, Field(min_length=1, max_length=4096)]


@routes.post("/pause")
async def pause(request: Request) -> dict[str, Any]:
    """Pauses every worker. The query's `mode` is `abort` or `keep`, which retracts unless `clear_cache` is false."""
    mode, clears = request.query_params.get("mode", "abort"), _switch(request, "clear_cache", default=True)
    if mode not in ("abort", "keep"):
        raise RequestError("mode", "must be abort or keep; with keep, open requests go on after /resume")
    if _switch(request, "wait_for_inflight_requests"):  # the older name of mode=wait
        raise RequestError("wait_for_inflight_requests", "is not supported; use mode=keep")
    await service_of(request).updater.pause("abort" if mode == "abort" else "retract" if clears else "in_place")
    return {"message": "generation is paused", "status": "paused"}


routes.post("/resume", description="Ends all pauses, as `/continue_generation` does.")(continue_generation)


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request, body: ResetRequest) -> dict[str, Any]:
    """Forgets the cached prefixes. In a pause, `reset_running_requests` also retracts the open requests."""
    service = service_of(request)
    # Outside a pause, the update that follows retracts them.
    if (body.reset_running_requests or _switch(request, "reset_running_requests")) and service.fleet.paused:
        await service.updater.pause("retract")
    return await flush_cache(request)


@routes.post("/update_weights")
async def update_weights(request: Request, body: FolderRequest) -> dict[str, Any]:
    """Serves the tensors in the folder `weight_dir`, which needs no config."""
    await service_of(request).updater.load(body.weight_dir, None, False, is_checkpoint=False)
    return {"message": "the weights are updated"}


def _switch(request: Request, name: str, default: bool = False) -> bool:
    if (value := request.query_params.get(name, str(default)).lower()) not in ("true", "false", "1", "0"):
        raise RequestError(name, "must be true or false")
    return value in ("true", "1")
