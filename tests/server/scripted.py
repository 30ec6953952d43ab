"""The real core and records, over a fleet in which the test plays the workers."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

from disagg import wire
from disagg.routing.fleet import ABORTED
from disagg.routing.record import Record
from engine.identity import Identity
from engine.request import Finish, Request, RequestOutput, SamplingParams, Token
from engine.settings import Settings
from server.monitoring.metrics import Latencies, Metrics
from server.protocol.body import Body
from server.routes.origin import Origin
from server.routes.reply import Reply
from server.service import Service, Ticket


def new_record(on_change=lambda record: None):
    return Record("id", Request("id", [], 0, SamplingParams()), (), on_change)


def emit(record, ids, reason=None, **more):
    """As the fleet takes a worker's output."""
    if not record.finish:
        record.append(RequestOutput("id", 0, record.position, [Token(id, -1.0) for id in ids], **more), "0")
        record.finish = reason and Finish(reason)
        record.on_change(record)


def advances(choice, outputs, reason):
    """A delta for each list of ids, until the choice ends."""
    for count, ids in enumerate(outputs, 1):
        if choice.finish is None:
            emit(choice.record, ids, reason if count == len(outputs) else None)
            choice.read()
            yield choice.advance()


class ScriptedFleet:
    weight_version, open_requests, awaited_adapters = "0", 0, ()
    keeping = staticmethod(nullcontext)

    def __init__(self, context_length):
        self.context_length, self.records = context_length, []
        self.on_submit = lambda record: None
        self.membership = SimpleNamespace(identity=Identity(1, "cpu", "float32", 16, "model", "none", "", "weights"))
        self.control = SimpleNamespace(state=wire.State(0))

    def check(self, prompt, params, resumed):
        pass

    def submit(self, submission, on_change):
        self.records.append(record := new_record(on_change))
        self.on_submit(record)
        return record

    def close(self, record):
        if not record.finish:
            record.finish = ABORTED
            record.on_change(record)


def scripted_service(model, context_length=4096, **settings):
    fleet = ScriptedFleet(context_length)
    return Service(
        Settings.of(**settings), model, SimpleNamespace(fleet=fleet), Metrics(fleet, Latencies()), None, None
    )


async def respond(service, reqs, format, streamed, on_body):
    """Runs a route's reply, for a client that stays."""

    async def send(message):
        on_body(message.get("body", b""))

    exchange = SimpleNamespace(ticket=Ticket(service, ""), send_directly=send, body_bytes=0)
    request = SimpleNamespace(
        app=SimpleNamespace(state=SimpleNamespace(service=service)),
        state=SimpleNamespace(exchange=exchange),
        scope={"path": ""},
    )
    reply = Reply(request, Origin(Body(), streamed, bytes(12), 0), reqs, format, {})
    await asyncio.wait_for(reply({"type": "http"}, asyncio.Future, send), 30)
