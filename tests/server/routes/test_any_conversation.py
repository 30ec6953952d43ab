"""The three APIs that converse, in every family's format: damaged requests, and damaged replies of a played worker."""

import json
from collections import Counter

import pytest

from server.tools.formats import THINK
from tests.mutations import mutated, rounds
from tests.server.apis import CONVERSATION, CONVERSING
from tests.server.routes.cuts import total
from tests.server.routes.played import Router
from tests.server.strict import checked, checked_stream
from tests.server.tools.families import FAMILIES, family_model
from tests.server.tools.replies import NAMES, PARAMETERS, some_reply

pytestmark = [pytest.mark.anyio, pytest.mark.slow_except("harmony")]

CHAT, RESPONSES, MESSAGES = CONVERSING
TOOLS = [{"type": "function", "function": {"name": it, "description": "", "parameters": PARAMETERS}} for it in NAMES]
ASK = {"messages": [{"role": "user", "content": "tools"}], "max_tokens": 3000, "seed": 1}
ASK["tools"] = sorted(TOOLS, key=str)
KEYS = ["type", "role", "content", "text", "id", "name", "arguments", "input", "output", "tools", "tool_calls", "$ref"]
KEYS += ["namespace", "summary", "encrypted_content", "strict", "source", "thinking", "reasoning", "enum", "default"]
VALUES = ["tool", "assistant", "system", "text", "reasoning", "thinking", "custom", "namespace", "item_reference", "#"]
VALUES += ["custom_tool_call", "tool_search_call", "tool_search_output", "baton1:/w==", '{"a": 1e999}', "[" * 2000]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=FAMILIES)
def router(request, tmp_path_factory):
    router = Router(family_model(tmp_path_factory.mktemp("model"), request.param), 0)
    router.pace.choice = max
    return router


def said(api, reply):
    """A whole reply's reasoning, content and names of calls."""
    if api is CHAT:
        message = reply["choices"][0]["message"]
        calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
        return message.get("reasoning_content") or "", message["content"] or "", calls
    items = reply["content"] if api is MESSAGES else checked(reply)["output"]
    parts = [part for item in items for part in item.get("content", [item])]
    thought = "".join(
        it.get("thinking", it.get("text")) for it in parts if it["type"] in ("thinking", "reasoning_text")
    )
    content = "".join(it["text"] for it in parts if it["type"] in ("text", "output_text"))
    return thought, content, [it["name"] for it in parts if "name" in it]


async def next_prompts(router, body, response):
    """From the stored response, and from its items sent again."""
    more = [{"role": "user", "content": "More"}]
    own = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for fields in {"previous_response_id": response["id"], "input": more}, {"input": own + response["output"] + more}:
        reply = await router.post(RESPONSES.path, body | fields | {"stream": False, "max_output_tokens": 1})
        assert reply.status_code in (200, 400), (body, reply.text)
        yield router.submissions[-1].prompt if reply.status_code == 200 else None


async def test_any_reply_is_the_same_in_each_api_and_can_be_resumed_and_gone_on_from(router):
    dialect = router.model.dialect
    for rng in rounds(3, dialect.calls.name):
        router.calling = text = some_reply(rng, dialect.calls, dialect.reasoning or THINK, rng.choice([0, 1, 3]))
        stops, wholes = [text[rng.randint(0, len(text)) :][:4]] * (rng.random() < 0.3), []
        for api in CONVERSING:
            body = api.body(ASK) | {"stop_sequences" if api is MESSAGES else "stop": stops}
            whole = (await router.post(api.path, body | {"stream": False})).json()
            wholes.append(said(api, whole))
            sent = await router.stream(api.path, body)
            before = sent[: rng.randint(1, len(sent))]
            resumed = before + await router.stream(api.path, body, before[-1].id)
            assert total(api.path, resumed) == total(api.path, sent), text
            if api is RESPONSES:
                assert said(api, checked_stream([each.data for each in sent])) == wholes[-1], text
                stored, resent = [each async for each in next_prompts(router, body, whole)]
                assert stored == resent, text
        assert wholes[0] == wholes[1] == wholes[2], text


@pytest.mark.parametrize("api", CONVERSING, ids=lambda api: api.path)
async def test_a_damaged_conversation_is_served_or_is_refused_by_its_field(router, api):
    router.calling, statuses = "", Counter()
    for rng in rounds(20, router.model.dialect.calls.name):
        body = api.body(json.loads(json.dumps(CONVERSATION))) | {"stream": False}
        for name in rng.choices([name for name, value in body.items() if isinstance(value, list)], k=rng.randint(1, 2)):
            body[name] = mutated(rng, body[name], KEYS, VALUES)
        reply = await router.post(api.path, body)
        statuses[reply.status_code] += 1
        if reply.is_error:
            assert reply.json()["error"]["message"].startswith(("messages", "input", "system", "tools")), reply.text
        elif api is RESPONSES:
            stored, resent = [each async for each in next_prompts(router, body, reply.json())]
            assert stored == resent, body
    assert {200, 400} <= statuses.keys() <= {200, 400, 404} and not router.service.held_tokens
