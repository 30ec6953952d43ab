"""A worker without a model. It speaks the wire protocol and gives each running request one token a step."""

import os
import time
from collections.abc import Callable
from itertools import islice

import zmq
from msgspec.structs import replace

from disagg import wire
from disagg.sockets.transport import Dialer, open_context
from engine.families.config import load_config
from engine.identity import NUMERICS_VERSION, Identity
from engine.request import Finish, Request, RequestOutput, Token
from engine.settings import Settings
from engine.weights.files import model_folder, tokenizer_digest

CONTEXT_LENGTH = 1 << 20
_VOCABULARY = 200  # ids that every tokenizer has
_COUNTERS = dict.fromkeys(("steps", "prompt_tokens", "cached_tokens", "prefill_tokens", "device_idle_seconds"), 0.0)


class MockWorker:
    def __init__(self, settings: Settings, step_seconds: float, quorum: int = 0) -> None:
        """It runs the oldest --max-running-requests of its requests, once it has had `quorum` at a time."""
        folder, self.name = model_folder(settings.model.model_path, weights=False), f"mock-{os.getpid()}-{id(self)}"
        self.step_seconds = step_seconds
        self.messages = 0  # to and from the router, without the echoes
        self.echoes = 0  # further reports with each step's tokens, as the other ranks of a large fleet would send
        self._settings = settings
        self._quorum = quorum
        self._requests: dict[str, tuple[Request, int]] = {}  # each with the position of its next token
        self._applied = wire.AppliedState()
        self._registration = wire.Register(
            session=1,
            info=wire.RankInfo(self.name, os.getpid(), "null", 0, (os.getpid(),)),
            identity=Identity(
                NUMERICS_VERSION, "mock", "bfloat16", settings.cache.page_size, "mock", "none", "", "mock"
            ),
            tokenizer=tokenizer_digest(folder),
            vocab_size=load_config(folder).vocab_size,
            context_length=CONTEXT_LENGTH,
            stats=wire.Stats(),
        )

    def run(self, is_stopped: Callable[[], bool]) -> None:
        context = open_context(self._settings.fleet)
        router, stepped = Dialer(context, self._settings.fleet.router or "", self.name), time.monotonic()
        router.send(self._registration)
        while not is_stopped():
            wait = min(stepped + self.step_seconds - time.monotonic(), wire.HEARTBEAT_SECONDS)
            zmq.select([router.socket], [], [], max(wait, 0.001))
            messages = [wire.decode(frame, wire.to_worker) for frame, _ in router.receive()]
            outputs = [output for message in messages if (output := self._obey(message))]
            if (now := time.monotonic()) >= stepped + self.step_seconds:
                stepped = max(stepped + self.step_seconds, now - self.step_seconds)
                outputs += self._step()
            if outputs or messages:
                running = min(len(self._requests), self._settings.schedule.max_running_requests)
                stats = wire.Stats(running, len(self._requests) - running)
                router.send(wire.Report(1, stats, None, outputs, self._applied))
                self.messages += len(messages) + 1
                for _ in range(self.echoes if any(output.tokens for output in outputs) else 0):
                    router.send(wire.Report(1, replace(stats, counters=_COUNTERS), None, [], self._applied))
        context.destroy()

    def _obey(self, message: wire.ToWorker) -> RequestOutput | None:
        match message:
            case wire.Submit(request):
                self._requests[request.id] = request, len(request.tokens)
                return RequestOutput(request.id, request.attempt, len(request.tokens))
            case wire.Abort(id):
                self._requests.pop(id, None)
            case wire.Heartbeat(state=state):
                self._applied = wire.AppliedState(state.serial, state.weights)
        return None

    def _step(self) -> list[RequestOutput]:
        if len(self._requests) < self._quorum:
            return []
        self._quorum, outputs = 0, []
        for request, position in list(islice(self._requests.values(), self._settings.schedule.max_running_requests)):
            is_last = position + 1 >= request.prompt_length + (request.params.max_new_tokens or 0)
            token, finish = Token(token_at(position), -1.0), Finish("length") if is_last else None
            outputs.append(RequestOutput(request.id, request.attempt, position, [token], finish=finish))
            self._requests[request.id] = request, position + 1
            if is_last:
                del self._requests[request.id]
        return outputs


def token_at(position: int) -> int:
    return 32 + position % _VOCABULARY
