import asyncio

import httpx
import pytest

from server.app import create_app
from server.http.gate import Gate
from tests.server.apis import events_in
from tests.server.dialects import ID, TEMPLATES, served_model
from tests.server.scripted import emit, scripted_service
from tests.server.strict import checked, checked_stream


class Scripted:
    """The real application, with a model that says what the test tells it to, a token at a time."""

    def __init__(self, model):
        self.model, self.service = model, scripted_service(model, api_key="user", admin_api_key="admin")
        self._gate, self._tokens, self._reason = Gate(create_app(self.service), self.service), [], "stop"
        submit = self.service.fleet.submit

        def answer(submission, on_change):
            self.submission, record = submission, submit(submission, on_change)
            asyncio.get_running_loop().call_soon(self._play, record, self._tokens)
            return record

        self.service.fleet.submit = answer

    @property
    def prompt(self):
        return self.model.tokenizer.decode(self.submission.prompt)

    def send(self, method, path, body=None, key="user"):
        async def send():
            async with httpx.AsyncClient(transport=httpx.ASGITransport(self._gate), base_url="http://localhost") as it:
                return await it.request(method, path, json=body, headers={"Authorization": f"Bearer {key}"})

        return asyncio.run(asyncio.wait_for(send(), 30))

    def post(self, body, says="Yes", reason="stop", path="/v1/responses", key="user"):
        self._tokens, self._reason = self.model.tokenizer.encode(says) + [ID["<eos>"]] * (reason == "stop"), reason
        return self.send("POST", path, body, key)

    def respond(self, body, says="Yes", reason="stop"):
        reply = self.post(body, says, reason)
        assert reply.status_code == 200, reply.text
        return checked_stream(list(events_in([reply.content]))) if body.get("stream") else checked(reply.json())

    def _play(self, record, tokens):
        record.is_accepted = True
        emit(record, tokens[:1], None if tokens[1:] else self._reason)
        if tokens[1:]:
            asyncio.get_running_loop().call_later(0.0001, self._play, record, tokens[1:])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    return served_model(tmp_path_factory.mktemp("model"), TEMPLATES["may think"].replace("{{ m.content }}", thinking))


@pytest.fixture
def server(model):
    return Scripted(model)
