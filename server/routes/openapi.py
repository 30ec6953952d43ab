"""The OpenAPI description of the routes. Its request schemas are the models that validate the requests."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from server.http.access import GENERATION_PATHS, OPEN_PATHS, is_admin
from server.protocol.body import Body
from server.routes import chat, completions, control, generate, tokens, weights

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": chat.ChatRequest,
    "/v1/completions": completions.CompletionRequest,
    "/generate": generate.GenerateRequest,
    "/tokenize": tokens.TokenizeRequest,
    "/v1/tokenize": tokens.TokenizeRequest,
    "/detokenize": tokens.DetokenizeRequest,
    "/v1/detokenize": tokens.DetokenizeRequest,
    "/pause_generation": control.PauseRequest,
    "/continue_generation": control.ContinueRequest,
    "/abort_request": control.AbortRequest,
    "/drain_worker": control.DrainRequest,
    "/update_weights_from_disk": weights.DiskRequest,
    "/update_weight_version": weights.VersionRequest,
    "/init_weights_update_group": weights.InitRequest,
    "/destroy_weights_update_group": weights.GroupRequest,
    "/update_weights_from_distributed": weights.BucketRequest,
    "/begin_weight_update": weights.BeginRequest,
    "/end_weight_update": Body,
}

_SCHEMAS = "#/components/schemas/"


class ErrorDetail(Body):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Body):
    error: ErrorDetail


def describe(routers: Iterable[APIRouter]) -> dict[str, Any]:
    shapes: list[type[Body]] = [*BODIES.values(), Error]
    references, schemas = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template=_SCHEMAS + "{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in (route for router in routers for route in router.routes):
        if isinstance(route, APIRoute) and route.include_in_schema:
            for method in sorted(route.methods or ()):
                operation = paths.setdefault(route.path_format, {})[method.lower()] = _operation(route)
                if method == "POST" and (shape := BODIES.get(route.path)):
                    content = {"application/json": {"schema": references[shape, "validation"]}}
                    needs_body = any(field.is_required() for field in shape.model_fields.values())
                    operation["requestBody"] = {"required": needs_body or not is_admin(route.path), "content": content}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve")},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in ("apiKey", "adminKey")},
        },
    }


def _operation(route: APIRoute) -> dict[str, Any]:
    kinds = ["text/plain"] if route.path == "/metrics" else ["application/json"]
    kinds += ["text/event-stream"] * (route.path in GENERATION_PATHS)
    refusal = {"application/json": {"schema": {"$ref": _SCHEMAS + "Error"}}}
    operation: dict[str, Any] = {
        "description": route.description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {
            "200": {"description": "Success", "content": {kind: {} for kind in kinds}},
            "default": {"description": "A refusal, which names the field at fault", "content": refusal},
        },
    }
    if route.path not in OPEN_PATHS:  # the empty choice is a server without keys
        operation["security"] = [{"adminKey" if is_admin(route.path) else "apiKey": []}, {}]
    return operation
