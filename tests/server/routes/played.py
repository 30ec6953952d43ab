"""The real application, in front of a worker that is played: at a random pace, and its choices in a random order."""

import asyncio
import random

import httpx

from disagg import wire
from engine.request import Finish, RequestOutput, RequestStats, Token
from server.app import create_app
from server.http.gate import Gate
from server.tools.formats import HERMES
from tests.server.dialects import ID
from tests.server.routes.cuts import sent_in
from tests.server.scripted import scripted_service

CALLING = "<think>Só\n</think>\n€1 " + HERMES.written("f", '{"a": "é"}') + " ok"


class Router:
    def __init__(self, model, cached, **settings):
        self.service = service = scripted_service(model, **{"incremental_streaming_output": True} | settings)
        gate, submit = Gate(create_app(service), service), service.fleet.submit
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(gate), base_url="http://localhost")
        self.model, self.cached, self.pace, self.tasks, self.submissions = model, cached, random.Random(cached), [], []
        self.before_token = lambda record: None
        self.text, self.calling = "", CALLING
        self.logprob = lambda at: -1 / (at + 1)

        def answer(submission, on_change):
            self.submissions.append(submission)
            self.tasks.append(asyncio.create_task(self._play(submission, record := submit(submission, on_change))))
            return record

        service.fleet.submit = answer

    async def post(self, path, body, last=None):
        return await self.http.post(path, json={"stream": True} | body, headers={"Last-Event-ID": last} if last else {})

    async def stream(self, path, body, last=None):
        response = await self.post(path, body, last)
        assert response.status_code == 200, response.text
        return sent_in(response.content)

    def load_weights(self, digest):
        self.service.fleet.control.state = wire.State(0, wire.Weights("new", "file", digest))

    async def _play(self, submission, record):
        """The reply follows from the seed, the choice and the prompt."""
        params, tokenizer = submission.params, self.model.tokenizer
        rng = random.Random(repr((params.seed, params.choice, submission.prompt)))
        text = self.text or "".join(rng.choices("ab€", k=rng.randrange(6)))
        ids = [*tokenizer.encode(self.calling if "tools" in tokenizer.decode(submission.prompt) else text), ID["<eos>"]]
        reason, ids = "stop" if ids[: params.max_new_tokens] == ids else "length", ids[: params.max_new_tokens]
        top = ((97, -0.5),) * params.top_logprobs
        first = {"scores": [Token(id, -2.0, top) for id in submission.prompt[params.score_from or 10**6 :]]}
        first["stats"], record.is_accepted = RequestStats(cached_tokens=self.cached), True
        record.on_change(record)
        while not record.finish:
            for _ in range(self.pace.choice([1, 4, 4, 12])):
                await asyncio.sleep(0)
            await (self.before_token(record) or asyncio.sleep(0))
            if not record.finish:
                places = range(len(ids))[len(record.tokens) :][: self.pace.choice([1, 1, 2, 5])]
                tokens = [Token(ids[at], self.logprob(at), top) for at in places]
                record.append(RequestOutput("", 0, 0, tokens, **first), "0")
                first, record.finish = {}, Finish(reason) if len(record.tokens) == len(ids) else None
                record.on_change(record)
