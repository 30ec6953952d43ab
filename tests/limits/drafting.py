"""How far a real engine drafts, and from how much."""

from contextlib import contextmanager
from math import ceil
from unittest.mock import patch

from engine.errors import LaunchError
from engine.request import SamplingParams
from tests.checkpoints import edit_config, tiny_family
from tests.engines import generate, replies_of, running
from tests.heads import TARGET_LAYERS, DFlash, MultiLayer, tiny_target
from tests.limits.case import WORKS, Case, around
from tests.limits.scheduling import ENGINE_MEBIBYTES, bound, plans, step_tokens

_NGRAM = {"speculative_algorithm": "NGRAM"}
_ONLY_7 = {"temperature": 0, "logit_bias": {7: 100}}
_REPEATING = [7] * 40, SamplingParams(450, **_ONLY_7)  # every drafter is always right about it


def own_tokens(rigs, size):
    """The reply's first token occurs once before, and what followed it there is `size` from the end."""
    model = tiny_family(rigs.folder / "own tokens", "mistral", max_position_embeddings=2 * size)
    job = [1, 7, 9] + [1] * (size - 2), SamplingParams(3, **_ONLY_7)
    (reply,) = replies_of(model, [job], **_NGRAM, speculative_num_steps=1, max_total_tokens=size + 64)
    return WORKS if reply.stats.drafted_tokens else "nothing is drafted"


@contextmanager
def _with_cheap_drafts(model, **settings):
    """Their measured cost would depend on the machine."""
    with patch("engine.schedule.draft_length._DraftCost.ratio", return_value=0.001), running(model, **settings) as it:
        yield it


def _most_drafts(model, **settings):
    with _with_cheap_drafts(model, **settings) as engine:
        (reply,) = generate(engine, [_REPEATING])
    return max(len(output.tokens) for output in reply.outputs) - 1


def _standalone(rigs):
    return {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(rigs.tiny)}


def recurrent_drafts(rigs, _):
    return _most_drafts(tiny_family(rigs.folder / "recurrent drafts", "qwen3.5"), **_NGRAM)


def block_drafts(rigs, limit):
    (folder := rigs.folder / "block").mkdir()
    flags = DFlash(folder).flags
    edit_config(folder, block_size=2 * limit)
    return _most_drafts(tiny_target(rigs.folder / "block's target"), **flags)


def layer_drafts(rigs, limit):
    """A head with fewer layers than the limit uses all of them too."""
    target = tiny_target(rigs.folder / "layers' target")

    def most(layers):
        with patch.object(MultiLayer, "prefixes", [f"model.layers.{TARGET_LAYERS + at}." for at in range(layers)]):
            head = MultiLayer(rigs.folder / f"{layers} layers")
        edit_config(head.folder, num_nextn_predict_layers=layers)
        return _most_drafts(target, **head.flags)

    assert most(limit - 1) == limit - 1
    return most(limit + 1)


def in_a_batch(least):
    """Whether a request gets so many drafts in any step that decodes the whole batch."""

    def attempt(rigs, rows):
        with _with_cheap_drafts(rigs.tiny, **_NGRAM, max_total_tokens=None) as engine:
            steps = [plan.work for plan in plans(engine, [_REPEATING] * rows) if len(plan.work) == rows]
        most = max(work.length - 1 for step in steps if all(work.start is None for work in step) for work in step)
        return WORKS if most >= least else f"it drafts {most}"

    return around(attempt)


def share_of_a_step(rigs, _):
    with _with_cheap_drafts(rigs.tiny, **_NGRAM, max_total_tokens=None) as engine:
        decoding = [plan for plan in plans(engine, [_REPEATING] * 32) if all(work.start is None for work in plan.work)]
        return max(map(step_tokens, decoding)) / engine.limits.step_tokens


def remembered_megabytes(rigs, _):
    with running(rigs.tiny, **_NGRAM) as engine:
        return ceil(engine.executor.draft_runner._drafter._memory.entries.nbytes / 10**6)


def _flag(words, name, refusal, drafts=lambda value: value):
    def attempt(rigs, value):
        try:
            most = _most_drafts(rigs.tiny, **_standalone(rigs), **{name: value})
        except LaunchError as error:
            return str(error)
        return WORKS if most == drafts(value) else f"it drafts {most}"

    return Case(words, name, "own", around(attempt), refusal, ENGINE_MEBIBYTES)


CASES = [
    Case("own last # tokens", "NGRAM", "own", around(own_tokens), "nothing is drafted", ENGINE_MEBIBYTES),
    bound("can verify # drafts", "NGRAM", lambda rigs, _: _most_drafts(rigs.tiny, **_NGRAM)),
    bound("drafts (# in a recurrent model)", "NGRAM", recurrent_drafts),
    bound("verifying drafts takes at most # of `--chunked-prefill-size`", "NGRAM", share_of_a_step),
    bound("`--speculative-cache-megabytes` (#)", "NGRAM", remembered_megabytes),
    bound("from none to #", "STANDALONE", lambda rigs, _: _most_drafts(rigs.tiny, **_standalone(rigs))),
    bound("its whole block, up to # drafts", "a larger block", block_drafts),
    bound("all its layers instead, and DFlash its whole block, up to # drafts", "more layers", layer_drafts),
    Case("gets 16 drafts only in a batch of up to #", "NGRAM", "own", in_a_batch(16), "drafts 15$", ENGINE_MEBIBYTES),
    Case("and none in one of over #", "NGRAM", "own", in_a_batch(1), "drafts 0$", ENGINE_MEBIBYTES),
    _flag("fixes the number of drafts, at up to #", "speculative_num_steps", "between 1 and #"),
    _flag("Only #, a chain, is supported", "speculative_eagle_topk", "above # is not supported", lambda _: 8),
]
