"""The limits on what replies hold."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock, patch

from benchmarks.tiny_families import FAMILIES
from engine.families.config import parse_config
from engine.parts.routing_layout import RoutingLayout
from engine.request import SamplingParams
from engine.settings import Settings
from server.errors import GenerationFailed
from server.generation.logprob_budget import LogprobBudget
from server.routes.stream import EventStream
from tests.limits.case import NATIVE, TEXT, WORKS, Case, around, flag_limits, reaching, send


def open_logprobs(_, replies):
    """With the router's own count, since real ones would take gigabytes. One reply leaves room for a last."""
    each, last = flag_limits()["--max-reply-logprobs"], 1 << 16
    req = SimpleNamespace(logprobs_per_token=2, params=SamplingParams(), prompt=[5], resumed=[])

    def attempt(count):
        service = SimpleNamespace(settings=Settings(), context_length=each, open_logprobs=0)
        try:
            for logprobs in (*[each] * (replies - 1), each - last, count):
                LogprobBudget(service, [req], "logprobs").spend(0, logprobs // 2)
        except GenerationFailed as error:
            return str(error)
        return WORKS

    return attempt(last), attempt(last + 2)


def expert_ids(_, count):
    config = FAMILIES["mixtral"] | {"num_local_experts": count, "vocab_size": 64}
    layout = RoutingLayout.of(parse_config(config, *config["architectures"]))
    return WORKS if layout.dtype.itemsize == 1 else f"an id takes {layout.dtype.itemsize} bytes"


def large_event(_, size):
    """Only a wait that is asked for can be told from a slow host, so the stream's surroundings are mocks."""
    stream = Mock(_send=AsyncMock(), _digest=Mock(value=0), _format=Mock(framed=lambda _: [bytes(size)]))
    with patch("asyncio.sleep", AsyncMock()) as sleep:
        asyncio.run(EventStream._rise(stream, Mock(choices=[Mock(finish=None)]), 1))
    stream._send.assert_awaited_once()
    return "the next waits" if sleep.await_count else WORKS


def completion_tokens(fleet, _):
    return send(fleet, TEXT, {"prompt": "Hi", "ignore_eos": True}).json()["usage"]["completion_tokens"]


def new_tokens(fleet, _):
    return len(send(fleet, NATIVE, {"text": "Hi", "sampling_params": {"ignore_eos": True}}).json()["output_ids"])


CASES = [
    Case("all open replies hold # times that", "counted", "own", open_logprobs, "more than # times"),
    Case("or two if the model has over # experts", "a config", "own", around(expert_ids), "takes 2 bytes"),
    Case("Events over # come less often", "one event", "own", around(large_event), "the next waits"),
    Case("completions have #, and", "by default", "served", reaching(completion_tokens), "stops at #"),
    Case("`max_new_tokens` is #", "by default", "served", reaching(new_tokens), "stops at #"),
]
