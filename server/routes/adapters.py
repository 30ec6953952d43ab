"""Admin routes that load and unload LoRA adapters, with SGLang's fields and vLLM's."""

from typing import Annotated, Any

from fastapi import Request
from pydantic import Field

from disagg.routing.adapter_loader import NoSuchAdapter
from server.http.responses import HttpError
from server.http.route import Role, routes_for, service_of
from server.protocol.body import Body, Name
from server.routes.control import Outcome

routes = routes_for(Role.ADMIN, Outcome)


class UnloadRequest(Body):
    harmless = frozenset({"lora_id", "lora_int_id"})

    lora_name: Annotated[Name, Field(min_length=1)]


class LoadRequest(UnloadRequest):
    harmless = UnloadRequest.harmless | {"pinned", "is_3d_lora_weight"}  # a slot is only a cache; shapes tell the rest

    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool | None = None


@routes.post("/load_lora_adapter")
@routes.post("/v1/load_lora_adapter")
@routes.post("/skyrl/v1/load_lora_adapter")
async def load_lora_adapter(request: Request, body: LoadRequest) -> dict[str, Any]:
    """Serves the PEFT adapter at `lora_path` as `lora_name`. With `load_inplace: false`, the name must be new."""
    await service_of(request).adapter_loader.load(body.lora_name, body.lora_path, body.load_inplace is not False)
    return _outcome(request, f"the adapter {body.lora_name!r} is loaded")


@routes.post("/unload_lora_adapter")
@routes.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(request: Request, body: UnloadRequest) -> dict[str, Any]:
    """Takes the adapter `lora_name` away from new requests."""
    try:
        await service_of(request).adapter_loader.unload(body.lora_name)
    except NoSuchAdapter as error:
        raise HttpError(404, str(error), "lora_name", "model_not_found") from None
    return _outcome(request, f"the adapter {body.lora_name!r} is unloaded")


def _outcome(request: Request, message: str) -> dict[str, Any]:
    return {"message": message, "loaded_adapters": service_of(request).adapters}
