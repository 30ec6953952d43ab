"""The Messages route from a request to its reply, with a script in place of a worker."""

import asyncio
import json

from server.routes.messages.format import MessagesFormat
from server.routes.messages.request import MessagesRequest
from server.tools.formats import HERMES
from tests.checkpoints import EOS
from tests.server.apis import events_in
from tests.server.scripted import emit, respond, scripted_service

ASK = {"role": "user", "content": "Hi"}
TOOL = {"name": "f", "input_schema": {"type": "object"}}
CALL = HERMES.written("f", '{"a": "é"}')


def request(**fields):
    body = MessagesRequest.model_validate_json(json.dumps({"messages": [ASK], "seed": 1} | fields))
    body.refuse_unsupported()
    return body


def replied(model, text, ending="stop", **fields):
    """The message for a model that writes `text` a token at a time, and the events for the same."""
    body, ids = request(**fields), model.tokenizer.encode(text) + [EOS] * (ending == "stop")

    async def write(record):
        for id in ids[:-1]:
            emit(record, [id])
            for _ in range(4):  # until the reply has read it
                await asyncio.sleep(0)
        emit(record, ids[-1:], ending)

    async def sent(streamed):
        service, chunks, writers = scripted_service(model), [], []
        service.fleet.on_submit = lambda record: writers.append(asyncio.create_task(write(record)))
        format = MessagesFormat("model", "id", body.eager_tools())
        await respond(service, body.prepare(model, "id", 4096), format, streamed, chunks.append)
        return chunks

    events = list(events_in(asyncio.run(sent(True))))
    return None if ending == "error" else json.loads(b"".join(asyncio.run(sent(False)))), events


def built(events):
    """The message that a client makes of them. They must come in Anthropic's order."""
    start, *inner, ending, stop = events
    assert [each["type"] for each in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks, is_open = [], False
    for event in inner:
        assert is_open != (event["type"] == "content_block_start")
        is_open = event["type"] != "content_block_stop"
        blocks += [dict(event["content_block"])] if "content_block" in event else []
        assert event["index"] == len(blocks) - 1
        for name, piece in event.get("delta", {}).items():
            blocks[-1][name] = blocks[-1].get(name, "") + piece * (name != "type")
        if not is_open and "partial_json" in blocks[-1]:
            blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json"))
    assert not is_open
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}
