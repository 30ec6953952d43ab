"""The plain run: one engine in this process, with no drafter, cache, server or disturbance."""

from contextlib import ExitStack
from dataclasses import replace

from engine.request import Grammar, SamplingParams
from tests.adapters import opened
from tests.checkpoints import EOS
from tests.compat.seeded import byte_tokenizer
from tests.engines import generate, running
from tests.pairs.streams import LETTERS, MOST_TOKENS

TOKENIZER = byte_tokenizer()
BIAS = {TOKENIZER.encode(each).ids[0]: 25 if each in LETTERS else -25 for each in f"{LETTERS} \n"}


class Plain(ExitStack):
    def __init__(self, folder, models, tokenizer):
        """All that name one `tokenizer` folder share their compiled grammars."""
        super().__init__()
        plainly = {"threads": 1, "disable_radix_cache": True, "disable_overlap_schedule": True}
        engine = self.enter_context(running(folder, **plainly, **models.rounding))
        self.identity, self._engine = engine.weights.identity, replace(engine, folder=tokenizer)
        self.open(models.adapters)

    def open(self, adapters):
        self._adapters = {name: opened(self._engine, each) for name, each in adapters.items()}

    def replies(self, streams, resumed=None):
        """With `resumed`, what follows each one's tokens."""
        jobs = [(TOKENIZER.encode(each.prompt).ids, self._params(each)) for each in streams]
        return generate(self._engine, jobs, resumed)

    def _params(self, stream):
        grammar = stream.constraint and Grammar(*stream.constraint[:2], (EOS,))
        own = {"seed": stream.seed, "grammar": grammar, "adapter": self._adapters.get(stream.adapter, "")}
        return SamplingParams(MOST_TOKENS, logit_bias=BIAS, stop_token_ids=(EOS,), **stream.sampling, **own)
