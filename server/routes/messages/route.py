"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import Request, Response

from engine.errors import PromptTooLong
from server.errors import spelled
from server.generation.chat import chat_text
from server.http.responses import AnthropicError, Json
from server.http.route import Role, offloaded, routes_for, service_of
from server.routes.messages.format import MessagesFormat
from server.routes.messages.request import MessagesRequest, PromptFields
from server.routes.origin import Origin
from server.routes.reply import Reply

routes = routes_for(Role.GENERATION, error=AnthropicError)
counting_routes = routes_for(Role.CLIENT, error=AnthropicError)


@routes.post("/v1/messages")
async def messages(request: Request, body: MessagesRequest) -> Response:
    """Answers a conversation, as Anthropic does."""
    service = service_of(request)
    service.check_model_name(body.model_name())
    origin = Origin.of(request, body, body.stream)
    origin.pin(body)
    id, context_length, spelling = body.rid or f"msg_{origin.id()}", service.context_length, body.spelling()
    with spelled(spelling):
        reqs = await offloaded(request, lambda: body.prepare(service.model, id, context_length))
    format = MessagesFormat(reqs[0].adapter or service.model.name, id, body.eager_tools())
    return Reply(request, origin, reqs, format, spelling)


@counting_routes.post("/v1/messages/count_tokens")
async def count_tokens(request: Request, body: PromptFields) -> Response:
    """Gives the `input_tokens` of a conversation, even of one that is longer than the context."""
    service = service_of(request)
    service.check_model_name(body.model_name())
    model, context_length = service.model, service.context_length

    def count() -> int:
        text = chat_text(model, body.conversation(model), body.formats())
        if len(text) > (limit := model.text_limit(context_length)):
            raise PromptTooLong(f"has {len(text)} characters; the limit is {limit}", context_length)
        return len(model.chat_encoder.encode(text))

    with spelled(body.spelling()):
        return Json({"input_tokens": await offloaded(request, count)})
