"""POST /v1/responses, and GET and DELETE /v1/responses/{id}"""

from fastapi import Request, Response

from engine.errors import RequestError
from server.errors import spelled
from server.generation.sampling import TokenizedRequest
from server.http.responses import Json
from server.http.route import Role, offloaded, routes_for, service_of
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.routes.responses.format import ResponsesFormat
from server.routes.responses.history import History, not_found, store_errors
from server.routes.responses.request import SPELLING, ResponsesRequest

routes = routes_for(Role.GENERATION)
stored_routes = routes_for(Role.CLIENT)


@routes.post("/v1/responses")
async def create_response(request: Request, body: ResponsesRequest) -> Response:
    """Answers a conversation, as OpenAI's Responses API does."""
    service = service_of(request)
    service.check_model_name(body.model)
    origin = Origin.of(request, body, body.stream)
    origin.pin(body)
    # Whatever nonce a client resumes with, a response cannot get the id of one that it goes on from.
    id = "resp_" + origin.id(f"after {body.previous_response_id}")
    model, context_length = service.model, service.context_length
    history = History(service.store, request.state.exchange, body)
    await history.load()

    def prepare() -> tuple[list[TokenizedRequest], ResponsesFormat, dict[str, str]]:
        conversation, toolbox = body.conversation(model, history.items())
        with spelled(spelling := SPELLING | toolbox.spelling()):
            reqs = body.prepare(model, conversation, id, context_length)
        name = reqs[0].adapter or model.name
        format = ResponsesFormat(id, origin.created, name, body, reqs[0], toolbox, history.keep)
        return reqs, format, spelling

    reqs, format, spelling = await offloaded(request, prepare)
    return Reply(request, origin, reqs, format, spelling)


@stored_routes.get("/v1/responses/{id}")
async def get_response(request: Request, id: str) -> Response:
    """Gives a stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise RequestError("stream", "is not supported for a stored response")
    with store_errors("id"):
        response = await service_of(request).store.response(request.state.exchange.caller, id)
    if response is None:
        raise not_found(404, id, "id", "response_not_found")
    return Response(response, media_type=Json.media_type)


@stored_routes.delete("/v1/responses/{id}")
async def delete_response(request: Request, id: str) -> Response:
    """Deletes a stored response."""
    with store_errors("id"):
        was_there = await service_of(request).store.delete(request.state.exchange.caller, id)
    if not was_there:
        raise not_found(404, id, "id", "response_not_found")
    return Json({"id": id, "object": "response", "deleted": True})
