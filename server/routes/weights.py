"""Admin routes that replace the weights, in SGLang's formats."""

import asyncio
import base64
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, get_args

import msgspec
from fastapi import Request
from pydantic import BeforeValidator, Field
from starlette.requests import ClientDisconnect

from disagg.weights.errors import UpdateFailed
from disagg.weights.orders import Incoming, Join
from disagg.weights.schema import Selector
from disagg.weights.update import Bucket
from disagg.weights.upload import PEEK_BYTES, WHAT_TO_SEND, Upload, is_pickle, is_safetensors
from engine.errors import RequestError
from server.http.body import parse_body
from server.http.route import Role, routes_for, service_of
from server.limits import MAX_BODY_BYTES
from server.protocol.body import Body, Integer, Items, Name
from server.routes.control import Outcome


class BucketRoute(Outcome):
    async def read(self, request: Request, shape: type[Body]) -> Body:
        try:
            return await self.parse(request, shape)
        except Exception as error:  # bad JSON, a bad field, or a body cut short
            await service_of(request).updater.miss_bucket(str(error) or "a bucket's request was cut short")
            raise

    async def parse(self, request: Request, shape: type[Body]) -> Body:
        return await super().read(request, shape)


class UploadRoute(BucketRoute):
    """Its body is JSON, or else the tensors themselves, with the other fields in the query."""

    async def parse(self, request: Request, shape: type[Body]) -> Body:
        upload = Upload(_chunks_of(request))
        if is_raw := is_safetensors(start := await upload.peek(PEEK_BYTES)) or is_pickle(start):
            query = {name: _SWITCHES.get(value.lower(), value) for name, value in request.query_params.items()}
            body = parse_body(msgspec.json.encode(query), TensorRequest)
        else:
            body = parse_body(await upload.peek(MAX_BODY_BYTES + 1) or b"{}", TensorRequest)
            upload = Upload(body.decoded())
        await upload.read_header()
        request.state.exchange.is_streamed = is_raw  # only now, since the header is held
        request.state.upload = upload
        return body


async def _chunks_of(request: Request) -> AsyncIterator[bytes]:
    try:
        async for chunk in request.stream():
            yield chunk
    except ClientDisconnect:
        raise UpdateFailed("a bucket's request was cut short") from None


routes, bucket_routes = routes_for(Role.ADMIN, Outcome), routes_for(Role.ADMIN, BucketRoute)
upload_routes = routes_for(Role.ADMIN, UploadRoute)

_SWITCHES = {"true": True, "false": False}
_NO_LORA = "save the adapter as PEFT does, and use /load_lora_adapter"
_LACKING = {
    "/update_weights_from_ipc": "use /update_weights_from_tensor, _from_distributed or _from_disk",
    "/load_lora_adapter_from_tensors": _NO_LORA,
    "/load_lora_adapter_from_distributed": _NO_LORA,
    "/register_lora_adapter": _NO_LORA,
    **dict.fromkeys(
        ("/get_world_size", "/init_weight_transfer_engine", "/collective_rpc", "/init_broadcaster"),
        "vLLM's workers cannot be joined or called; send weights through a folder, to /update_weights",
    ),
    "/pull_weights": "use /update_weights_from_disk with a whole checkpoint",
    "/get_weights_by_name": "weights cannot be read back",
    "/weights_checker": "weights cannot be read back",
}

_Label = Annotated[Name, Field(min_length=1)]
_Version = Annotated[_Label, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
_Port = Annotated[
    Integer,
    Field(ge=1, le=65535),
    BeforeValidator(lambda value: int(value) if isinstance(value, str) and value.isdecimal() else value),
]
_Size = Annotated[int, Field(ge=0, lt=1 << 63)]


class GroupRequest(Body):
    group_name: _Label = "weight_update_group"


class InitRequest(GroupRequest):
    master_address: _Label
    master_port: _Port
    rank_offset: Annotated[Integer, Field(ge=1)]  # the trainer is rank 0
    world_size: Annotated[Integer, Field(ge=2, le=65536)]
    backend: Literal["nccl", "gloo"] = "nccl"


class UpdateRequest(Body):
    # Pages of other weights never match, so there is nothing to flush. An update never ends a pause.
    harmless = frozenset({"flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step", "keep_pause"})

    weight_version: _Version | None = None
    abort_all_requests: bool | None = None


class DiskRequest(UpdateRequest):
    lacking = {"load_format": ("auto", "safetensors")}

    model_path: Annotated[str, Field(min_length=1, max_length=4096)]
    selector: Selector | None = None


class BucketRequest(UpdateRequest, GroupRequest):
    lacking = {"selector": get_args(Selector), "load_format": ("flattened_bucket",)}

    names: Items[str]
    dtypes: Items[str]
    shapes: Items[Annotated[Items[_Size], Field(max_length=8)]]

    def refuse_unsupported(self, path: str = "") -> None:
        """Only if it cannot be received: the trainer is already broadcasting."""
        for field in ("dtypes", "shapes"):
            if (count := len(getattr(self, field))) != len(self.names):
                raise RequestError(field, f"has {count} entries for {len(self.names)} names")

    def bucket(self) -> Bucket:
        refusal = ""
        try:
            super().refuse_unsupported()
        except RequestError as error:
            refusal = str(error)
        tensors = [
            Incoming(name, dtype.removeprefix("torch."), tuple(shape))
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True)
        ]
        extra, aborts = self.model_extra or {}, bool(self.abort_all_requests)
        flattened, selector = extra.get("load_format") == "flattened_bucket", None if refusal else extra.get("selector")
        return Bucket(self.group_name, tensors, flattened, self.weight_version, aborts, refusal, selector)


class TensorRequest(UpdateRequest):
    harmless = UpdateRequest.harmless | {"load_format"}  # the file says how its tensors lie

    serialized_named_tensors: Items[str] | str | None = None
    selector: Selector | None = None

    async def decoded(self) -> AsyncIterator[bytes]:
        """SGLang takes a copy for each rank."""
        field, given = "serialized_named_tensors", self.serialized_named_tensors
        if not given:
            raise RequestError(field, f"is required: {WHAT_TO_SEND}")
        first, *others = [given] if isinstance(given, str) else given
        try:
            data = await asyncio.to_thread(base64.b64decode, first, validate=True)
        except ValueError:
            raise RequestError(field, f"is not base64: {WHAT_TO_SEND}") from None
        if is_safetensors(data) and any(each != first for each in others):
            raise RequestError(field, "has entries that differ; the fleet is one rank, so send one with whole tensors")
        yield data


class BeginRequest(Body):
    harmless = frozenset({"sync_base"})

    selector: Selector | None = None


class VersionRequest(Body):
    new_version: _Version
    abort_all_requests: bool | None = None


@routes.post("/update_weights_from_disk")
async def update_weights_from_disk(request: Request, body: DiskRequest) -> dict[str, Any]:
    """Serves the checkpoint at `model_path`, which with `selector: "draft"` is the drafter's."""
    aborts = bool(body.abort_all_requests)
    await service_of(request).updater.load(body.model_path, body.weight_version, aborts, body.selector or "all")
    return {"message": "the weights are updated"}


@routes.post("/update_weight_version")
async def update_weight_version(request: Request, body: VersionRequest) -> dict[str, Any]:
    """Labels the newest weights `new_version`."""
    if body.abort_all_requests:
        await service_of(request).router.abort("running")
    await service_of(request).updater.relabel(body.new_version)
    return {"message": f"the newest weights are labelled {body.new_version}", "new_version": body.new_version}


@routes.post("/init_weights_update_group")
async def init_weights_update_group(request: Request, body: InitRequest) -> dict[str, Any]:
    """Joins a trainer's process group."""
    if body.rank_offset >= body.world_size:
        raise RequestError("rank_offset", f"must be less than world_size ({body.world_size})")
    address = body.master_address.strip("[]")  # as in a URL, for IPv6
    await service_of(request).updater.join(
        Join(body.group_name, address, body.master_port, body.rank_offset, body.world_size, body.backend)
    )
    return {"message": f"the fleet is rank {body.rank_offset} of group {body.group_name}"}


@routes.post("/destroy_weights_update_group")
async def destroy_weights_update_group(request: Request, body: GroupRequest) -> dict[str, Any]:
    """Leaves that group."""
    await service_of(request).updater.leave(body.group_name)
    return {"message": f"the fleet is not in group {body.group_name}"}


@bucket_routes.post("/update_weights_from_distributed")
async def update_weights_from_distributed(request: Request, body: BucketRequest) -> dict[str, Any]:
    """Receives one bucket of tensors."""
    return await _receive(request, body.bucket())


@upload_routes.post("/update_weights_from_tensor")
async def update_weights_from_tensor(request: Request, body: TensorRequest) -> dict[str, Any]:
    """Receives one bucket as a safetensors file: the body itself, or in base64 in `serialized_named_tensors`."""
    upload, version, aborts = request.state.upload, body.weight_version, bool(body.abort_all_requests)
    bucket = Bucket("", upload.tensors, version=version, abort_requests=aborts, selector=body.selector, upload=upload)
    return await _receive(request, bucket)


async def _receive(request: Request, bucket: Bucket) -> dict[str, Any]:
    committed = await service_of(request).updater.receive(bucket)
    held = "the bucket is held until its step is whole or is ended, as /end_weight_update does"
    return {"message": "the weights are updated" if committed else held}


@routes.post("/begin_weight_update")
async def begin_weight_update(request: Request, body: BeginRequest) -> dict[str, Any]:
    """Opens an update of several buckets."""
    await service_of(request).updater.begin(body.selector or "all")
    return {"message": "an update is open"}


@routes.post("/end_weight_update")
async def end_weight_update(request: Request, body: Body) -> dict[str, Any]:
    """Commits the buckets so far."""
    await service_of(request).updater.end()
    return {"message": "the update has ended"}


@routes.post("/post_process_weights")
async def post_process_weights(request: Request) -> dict[str, Any]:
    """Does nothing. miles calls it after every update."""
    return {"message": "weights are packed when they are committed, so there is nothing to do"}


async def _refuse(request: Request) -> dict[str, Any]:
    path = request.scope["path"]
    raise UpdateFailed(f"{path} is not supported: {_LACKING[path]}")


for _path in _LACKING:
    routes.get(_path)(_refuse)
    routes.post(_path)(_refuse)
