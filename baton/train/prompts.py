"""Where prompts come from: the user's file, or the model itself."""

import random
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import count

from baton.train import seeds
from baton.train.generate import Reply, Task
from baton.train.text import ModelText
from engine.errors import LaunchError
from engine.request import SamplingParams

REPLY_TOKENS = 256
HELD_OUT = 32
_TEMPERATURE = 0.8  # of the replies that are not greedy
_WHOLE_SENTENCES = re.compile(r".*[.?!](?=\s|$)", re.DOTALL)


class Supply(ABC):
    def __init__(self, text: ModelText, context_length: int) -> None:
        self._text, self._context_length = text, context_length

    @abstractmethod
    def tasks(self, start: int) -> Iterator[Task]:
        """Training tasks without end. `start` is how many were taken before."""

    @abstractmethod
    def held_out_tasks(self) -> list[Task]:
        """Tasks whose `prompt_from` is never trained on."""

    def prompt_from(self, reply: Reply) -> list[int]:
        """The prompt that a task had, or the one that it wrote."""
        if reply.task.opener is None:
            return reply.task.prompt
        message = reply.task.opener + self._text.decode(reply.tokens)
        ended = bool(reply.tokens) and reply.tokens[-1] in self._text.eos_ids
        if not ended and (whole := _WHOLE_SENTENCES.match(message)) and whole.end() > len(reply.task.opener):
            message = whole[0]
        return self._text.encode_chat([{"role": "user", "content": message.strip()}])

    def offer(self, reply: Reply) -> None:  # noqa: B027
        """Take a prompt that the model has written."""

    def task(
        self, prompt: list[int], temperature: float, seed: int = 0, most: int = REPLY_TOKENS, opener: str | None = None
    ) -> Task:
        most = min(most, self._context_length // 2)
        room = self._context_length - most
        if len(prompt) > room:  # the template is at the two ends, and usually the instruction too
            prompt = prompt[: room // 2] + prompt[room // 2 - room :]
        params = SamplingParams(
            max_new_tokens=most, temperature=temperature, stop_token_ids=self._text.eos_ids, seed=seed
        )
        return Task(prompt, params, opener)


class GivenPrompts(Supply):
    """Goes round the prompts as often as time allows. Only the first round has greedy replies, which would repeat."""

    def __init__(self, text: ModelText, context_length: int, prompts: list[list[int]]) -> None:
        super().__init__(text, context_length)
        distinct = sorted({tuple(self.task(prompt, 0).prompt) for prompt in prompts})
        if len(distinct) < 2:
            raise LaunchError("--prompts needs at least two different prompts: one is held out to measure the head")
        random.Random(0).shuffle(distinct)
        held = min(HELD_OUT, max(1, len(distinct) // 10))
        self._held_out, self._training = distinct[:held], distinct[held:]

    def tasks(self, start: int) -> Iterator[Task]:
        for number in count(start):
            round, index = divmod(number, len(self._training))
            greedy = round < 2 and (round + index) % 2 == 0  # each prompt once, and half of each round
            yield self.task(list(self._training[index]), 0 if greedy else _TEMPERATURE, number)

    def held_out_tasks(self) -> list[Task]:
        return [self.task(list(prompt), 0, most=1) for prompt in self._held_out]


class WrittenPrompts(Supply):
    """The model finishes a user's message from its first words, which even a small model does well."""

    def __init__(self, text: ModelText, context_length: int, held_out: list[list[int]]) -> None:
        super().__init__(text, context_length)
        self._held_out = held_out
        self._ready: deque[tuple[list[int], float]] = deque()

    def tasks(self, start: int) -> Iterator[Task]:
        for number in count(start):
            yield self.task(*self._ready.popleft(), number) if self._ready else self._writing(number, held_out=False)

    def held_out_tasks(self) -> list[Task]:
        return [self._writing(-1 - number, held_out=True) for number in range(HELD_OUT)]

    def offer(self, reply: Reply) -> None:
        prompt = self.prompt_from(reply)
        if prompt not in self._held_out:
            self._ready += [(prompt, 0), (prompt, _TEMPERATURE)]

    def _writing(self, number: int, held_out: bool) -> Task:
        opener, most = seeds.opener(random.Random(str(number)), held_out)
        return self.task(self._text.encode_opener(opener), 0.9, number, most, opener)
