"""Admin routes that lend the workers' memory to a trainer, under SGLang's names and vLLM's."""

from collections.abc import Iterable
from typing import Any, get_args

from fastapi import Request

from engine.errors import RequestError
from engine.machine.memory import MemoryTag
from server.http.route import Role, routes_for, service_of
from server.protocol.body import Body, Items, Name
from server.routes.control import Outcome

routes = routes_for(Role.ADMIN, Outcome)

_GRAPHS = "cuda_graph"  # ours hold no memory of their own


class MemoryRequest(Body):
    tags: Items[Name] | None = None


def memory_tags(given: Iterable[str] | None) -> list[MemoryTag]:
    """None, or none, means all. Raises RequestError."""
    known, names = get_args(MemoryTag), list(given or ())
    if unknown := [name for name in names if name not in (*known, _GRAPHS)]:
        raise RequestError("tags", f"must be among {', '.join(known)} and {_GRAPHS}; got {unknown[0][:64]!r}")
    return [tag for tag in known if tag in names or not names]


@routes.get("/release_memory_occupation")
@routes.post("/release_memory_occupation")
async def release_memory_occupation(request: Request, body: MemoryRequest) -> dict[str, Any]:
    """Frees `weights`, `kv_cache` or both on every worker. Requests wait meanwhile."""
    await service_of(request).updater.release_memory(_tags_of(request, body))
    return _standing(request)


@routes.get("/resume_memory_occupation")
@routes.post("/resume_memory_occupation")
async def resume_memory_occupation(request: Request, body: MemoryRequest) -> dict[str, Any]:
    """Takes those `tags` back. Requests go on once none is released."""
    await service_of(request).updater.resume_memory(_tags_of(request, body))
    return _standing(request)


@routes.post("/sleep")
async def sleep(request: Request) -> dict[str, Any]:
    """Releases both tags, at `?level=` 1 or 2. With `?mode=abort` it ends the running requests."""
    level, mode = request.query_params.get("level", "1"), request.query_params.get("mode", "keep")
    if level not in ("1", "2"):
        raise RequestError("level", "must be 1 or 2; /pause_generation pauses and frees nothing")
    if mode not in ("keep", "abort"):
        raise RequestError("mode", "must be keep or abort")
    await service_of(request).updater.release_memory(memory_tags(None))
    if mode == "abort":
        await service_of(request).router.abort("running")
    return _standing(request)


@routes.post("/wake_up")
async def wake_up(request: Request, body: MemoryRequest) -> dict[str, Any]:
    """Resumes each of `?tags=`, or all."""
    return await resume_memory_occupation(request, body)


@routes.get("/is_sleeping")
async def is_sleeping(request: Request) -> dict[str, Any]:
    """Says whether any memory is released."""
    return _standing(request)


def _tags_of(request: Request, body: MemoryRequest) -> list[MemoryTag]:
    """SGLang has them in the body and vLLM in the query. To overlook either would take all memory from a trainer."""
    return memory_tags([*(body.tags or ()), *request.query_params.getlist("tags")])


def _standing(request: Request) -> dict[str, Any]:
    released = service_of(request).fleet.released
    message = f"requests wait until the resume of {' and '.join(released)}" if released else "no memory is released"
    return {"message": message, "released": released, "is_sleeping": bool(released)}
