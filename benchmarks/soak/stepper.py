"""A plain engine in this process. Unlike a server, it can take new weights in place at a chosen token."""

import threading
from collections.abc import Generator
from contextlib import ExitStack, closing
from math import isfinite

from msgspec.structs import replace

from benchmarks.soak.checkpoints import Models
from benchmarks.soak.explain import Ending, Leg, Steps
from benchmarks.soak.replies import Token, token_of
from benchmarks.soak.traffic import CONTEXT_LENGTH, Json
from disagg.workers.admission import Admission
from engine import request
from engine.assemble import assemble
from engine.grammar.compiler import GrammarCompiler
from engine.settings import Settings
from engine.weights.files import weight_files
from server.model import ServedModel
from server.routes.generate import NativeSampling
from server.routes.token_rows import within_mask
from tests.adapters import opened

_PLAIN = {"disable_overlap_schedule": True, "disable_radix_cache": True, "disable_weight_sharing": True, "threads": 1}
_PLAIN |= {"context_length": CONTEXT_LENGTH, "max_total_tokens": 2 * CONTEXT_LENGTH, "max_running_requests": 1}
_COMPILE_SECONDS = 120

_Outputs = Generator[request.RequestOutput, None, None]


class Stepper:
    """It serves one thread at a time, and gains one token in each step."""

    def __init__(self, models: Models, cleanup: ExitStack) -> None:
        first, self._lock = models.checkpoints[0], threading.Lock()
        settings = Settings.of(model_path=str(first), device="cpu", quantization=models.quantization, **_PLAIN)
        self._model = ServedModel(settings.model, first)
        self.tokenizer = self._model.tokenizer
        if len(models.checkpoints) == 1:  # no reply will need it
            return
        self._engine = engine = cleanup.enter_context(closing(assemble(settings)))
        compiler = cleanup.enter_context(closing(GrammarCompiler(first, engine.config.vocab_size)))
        cleanup.callback(self._close)
        self._admission = Admission(engine.scheduler, compiler.matcher, engine.config.vocab_size)
        self._adapters = {name: opened(engine, folder) for name, folder in models.adapters.items()}
        files = [path for folder in models.checkpoints for (path,) in [weight_files(folder)]]
        self._weights = [(path, engine.weights.examine(path, lambda numbers: None)) for path in files]
        self._checkpoint, self._is_closed = 0, False

    def spell(self, prompt: list[int], ids: list[int]) -> str:
        before, after = (self.tokenizer.decode(prompt[-8:] + each, skip_special_tokens=True) for each in ([], ids))
        return after.removeprefix(before)

    def go_on(self, native: Json, prompt: list[int], index: int, legs: list[Leg], ids: list[int]) -> Steps:
        """What choice `index` of a request to /generate gives after `ids`, which the legs before the last wrote."""
        legs = legs[max(place for place, leg in enumerate(legs) if not leg.keeps_kv) :]  # all else has left no trace
        ids, params = ids[: legs[1].start - 1] if legs[1:] else ids[:], self._params(native, prompt, index)
        changes = {leg.start: leg.version.checkpoint for leg in legs}
        with self._lock, closing(self._outputs(prompt, ids[:], params, legs[0].version.checkpoint)) as outputs:
            for output in outputs:
                ids.append((token := output.tokens[0]).id)
                if len(ids) > legs[-1].start:
                    yield self._worded(token, native), self._ending(output, native, prompt, ids)
                elif len(ids) in changes:
                    self._load(changes[len(ids)])

    def _outputs(self, prompt: list[int], ids: list[int], params: request.SamplingParams, checkpoint: int) -> _Outputs:
        admission = self._admission
        assert not self._is_closed
        self._load(checkpoint)
        admission.submit(request.Request("reply", prompt + ids, len(prompt), params))
        try:
            for _, compiling in admission.compiling.values():
                compiling.result(_COMPILE_SECONDS)
            admission.advance()
            while self._engine.loop.step():
                yield from (output for output in admission.take_outputs() if output.tokens)
        finally:
            admission.abort("reply")

    def _close(self) -> None:
        with self._lock:  # a client may still be checking
            self._is_closed = True

    def _load(self, checkpoint: int) -> None:
        if checkpoint != self._checkpoint:
            self._engine.loop.settle()
            self._engine.replace_weights(*self._weights[checkpoint], lambda: None)
            self._checkpoint = checkpoint

    def _params(self, native: Json, prompt: list[int], index: int) -> request.SamplingParams:
        sampling = NativeSampling(**native["sampling_params"])
        own = {"max_new_tokens": sampling.max_new_tokens, "seed": sampling.sampling_seed}
        own |= {"top_logprobs": native["top_logprobs_num"]}
        params = sampling.recipe(self._model, None).reqs("reply", prompt, "", "", False, **own)[index].params
        mask = native["sampling_logprobs_mode"] if native["return_sampling_mask"] else None
        return replace(params, mask=mask, adapter=self._adapters.get(native.get("lora_path", ""), ""))

    def _worded(self, token: request.Token, native: Json) -> Token:
        rows = (token.id, token.logprob), *token.top
        row = [(self.tokenizer.token_text(id), logprob if isfinite(logprob) else None) for id, logprob in rows]
        worded = token_of(token.id, row) if native["return_logprob"] else Token(token.id)
        if not token.mask:
            return worded
        has_all = native["sampling_logprobs_mode"] == "support"
        logprobs = memoryview(token.mask_logprobs).cast("f").tolist() if has_all else within_mask(token)
        return worded._replace(mask=memoryview(token.mask).cast("i").tolist(), mask_logprobs=logprobs)

    def _ending(self, output: request.RequestOutput, native: Json, prompt: list[int], ids: list[int]) -> Ending | None:
        for stop in native["sampling_params"].get("stop", ()):
            if stop in self.spell(prompt, ids):
                return "stop", stop
        if not output.finish:
            return None
        return output.finish.reason, ids[-1] if output.finish.reason == "stop" else None
