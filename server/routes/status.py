"""Routes that report on the server: health, models, settings and metrics."""

from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from disagg.routing.fleet import Fleet
from server.http.responses import HttpError, Json
from server.http.route import Role, routes_for, service_of
from server.routes.vllm_config import vllm_config
from server.service import Service

probes, routes = routes_for(Role.OPEN), routes_for(Role.CLIENT)

_VERSION = version("baton-serve")

# RL trainers compare these SGLang settings with their own. A setting of the same name takes over.
_SGLANG_SETTINGS = {
    "num_gpus": 1,  # the fleet joins a trainer's group as one rank, whatever its size
    "internal_states": [{"world_size": 1}],
    "pp_size": 1,
    "ep_size": 1,
    "nnodes": 1,
    "node_rank": 0,
    "gpu_id_step": 1,
}


@probes.get("/health")
async def health(request: Request) -> Response:
    """Answers 200 once the launch is complete, and 503 before."""
    if not service_of(request).launched:
        raise HttpError(503, "the workers are still starting")
    return Json({"status": "ok"})


@probes.get("/ready")
@probes.get("/health_generate")
async def ready(request: Request) -> Response:
    """Answers 200 if a request would be served now, or 503 with the reason."""
    if not (fleet := service_of(request).fleet).ready:
        raise HttpError(503, _why_unready(fleet))
    return Json({"status": "ok"})


def _why_unready(fleet: Fleet) -> str:
    reasons = {
        "the server is shutting down": not fleet.is_admitting,
        f"memory is released ({' and '.join(fleet.released)}) until /resume_memory_occupation": fleet.released,
        "generation is paused until /continue_generation": fleet.paused,
        "no worker is ready": not fleet.has_workers,
        "the adapters of --lora-paths are still loading": fleet.awaited_adapters,
    }
    return "; ".join(reason for reason, holds in reasons.items() if holds)


@probes.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Gives the metrics, in Prometheus's format."""
    return Response(service_of(request).metrics.page(), media_type="text/plain; version=0.0.4; charset=utf-8")


@routes.get("/v1/models")
async def models(request: Request) -> Response:
    """Lists the served model, with its `max_model_len`, and then its adapters."""
    service = service_of(request)
    return Json({"object": "list", "data": [_model_card(service, each) for each in ("", *sorted(service.adapters))]})


@routes.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    """Describes the served model, or an adapter."""
    service = service_of(request)
    service.check_model_name(name)
    return Json(_model_card(service, service.model.adapter_of(name)))


@routes.get("/model_info")
@routes.get("/get_model_info")
async def model_info(request: Request) -> Response:
    """Gives the model's path, architecture and context length."""
    service = service_of(request)
    return Json(
        {
            "model_path": service.settings.model.model_path,
            "tokenizer_path": service.settings.model.model_path,
            "served_model_name": service.model.name,
            "is_generation": True,
            "architectures": [service.model.config.architecture],
            "vocab_size": service.model.config.vocab_size,
            "context_length": service.fleet.context_length,
            "preferred_sampling_params": service.model.chat_defaults,
            "weight_version": service.fleet.weight_version,
        }
    )


@routes.get("/get_weight_version")
async def weight_version(request: Request) -> Response:
    """Gives the label of the served weights."""
    return Json({"weight_version": service_of(request).fleet.weight_version})


@routes.get("/v1/loads")
async def loads(request: Request) -> Response:
    """Counts the open requests."""
    return Json({"loads": [{"num_reqs": service_of(request).fleet.open_requests}]})


@routes.get("/server_info")
async def server_info(request: Request) -> Response:
    """Gives the release, the settings, and the state of each router and rank."""
    return Json(_server_info(service_of(request)))


@routes.get("/get_server_info")
async def server_info_for_trainers(request: Request) -> Response:
    """Gives `/server_info` as trainers expect it: one rank, at the address that they dialed."""
    # miles demands the address that it dialed, and gives an engine `tp_size` ranks in its group.
    dialed = {"host": request.url.hostname, "port": request.url.port or (443 if request.url.is_secure else 80)}
    return Json(_server_info(service_of(request)) | dialed | {"tp_size": 1, "dp_size": 1})


def _server_info(service: Service) -> dict[str, Any]:
    return {
        **_SGLANG_SETTINGS,
        **service.settings.public(),
        "served_model_name": service.model.name,
        "context_length": service.fleet.context_length,
        "enable_return_routed_experts": service.model.routing is not None,
        "disaggregation_mode": "null",  # to a client, the fleet is one engine
        "weight_version": service.fleet.weight_version,
        "version": _VERSION,
        "adapters": service.adapters,
        "paused": service.fleet.paused,
        "released": service.fleet.released,
        "store_is_reachable": service.router.store.is_reachable,
        "routers": service.router.store.routers(),
        "vllm_config": vllm_config(service),
        "workers": service.fleet.membership.statuses(),
    }


def _model_card(service: Service, adapter: str) -> dict[str, Any]:
    return {
        "id": adapter or service.model.name,
        "object": "model",
        "created": service.model.created,
        "owned_by": "baton",
        "max_model_len": service.fleet.context_length,
    } | ({"parent": service.model.name} if adapter else {})
