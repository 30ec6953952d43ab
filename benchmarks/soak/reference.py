"""Compares a reply with what plain engines give: a server for each checkpoint, and one engine that changes weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import httpx

from benchmarks.soak.explain import KEPT, Leg, Steps, check_choice
from benchmarks.soak.fault import Fault
from benchmarks.soak.history import Version, Window
from benchmarks.soak.replies import Choice, ask
from benchmarks.soak.stepper import Stepper
from benchmarks.soak.traffic import GENERATE, Json, Request


class Reference:
    def __init__(self, servers: Sequence[httpx.Client], stepper: Stepper) -> None:
        self._servers, self._stepper = servers, stepper
        self.tokenize = stepper.tokenizer.encode

    def check(self, request: Request, choices: list[Choice], window: Window) -> list[str]:
        """Raises Fault. Gives the names of what the choices have proved."""
        faults = []
        for adapter in dict.fromkeys(each for each in window.adapters if each is not None):
            try:
                return self._check(request, choices, window, {"lora_path": adapter} if adapter else {})
            except Fault as fault:
                faults.append(f"with {adapter or 'the base model'}, {fault}")
        raise Fault("\n".join(faults) or "it was served by an adapter that was not loaded")

    def _check(self, request: Request, choices: list[Choice], window: Window, adapter: Json) -> list[str]:
        @cache
        def replay(checkpoint: int) -> list[Choice]:
            server = self._servers[checkpoint]
            if choices[0].has_tokens:
                return ask(server, request.route, request.body | adapter)
            messages = request.body.get("messages") or request.body["input"]
            prompt = server.post("/tokenize", json={"messages": messages}).raise_for_status().json()["tokens"]
            return ask(server, GENERATE, request.native | adapter | {"input_ids": prompt})

        proved: list[str] = []
        for index, choice in enumerate(choices):
            plain = _Plain(replay, self._stepper, request.native | adapter, index, window.versions[0])
            try:
                proved += check_choice(choice, window, plain)
            except Fault as fault:
                raise Fault(f"choice {index}, of the spans {choice.spans} in {window}: {fault}") from None
        return proved + [f"{KEPT}, {request.route}"] * proved.count(KEPT)


@dataclass(frozen=True)
class _Plain:
    replay: Callable[[int], list[Choice]]
    stepper: Stepper
    native: Json
    index: int
    any_version: Version

    def whole(self, version: Version) -> Choice:
        return self.replay(version.checkpoint)[self.index]

    def go_on(self, legs: list[Leg], ids: list[int]) -> Steps:
        return self.stepper.go_on(self.native, self.whole(self.any_version).prompt, self.index, legs, ids)

    def spell(self, ids: list[int]) -> str:
        return self.stepper.spell(self.whole(self.any_version).prompt, ids)
