"""A simulated engine to step by hand, for testing schedulers and transfers by the thousand."""

import random

from baton.sim.device import Timing
from baton.sim.engine import SimulatedEngine
from baton.sim.layout import Layout
from baton.sim.models import CheckedModel, hashes_of, token_after
from engine.request import Finish, Token
from engine.schedule.draft_length import DraftLength
from engine.settings import Settings
from tests.engines import Reply

LAYOUTS = {overlap: Layout((), Settings.of(disable_overlap_schedule=not overlap)) for overlap in (False, True)}


class RandomDraftLength(DraftLength):
    def __init__(self, most, rng):
        self.choose = lambda rows: rng.randint(0, most)


def simulated_engine(limits, seed=0, overlap=True):
    rng = random.Random(seed)
    lengths = RandomDraftLength(limits.drafts, rng)
    return SimulatedEngine(LAYOUTS[overlap], limits, CheckedModel(limits), rng, Timing(), draft_length=lengths)


def expected_reply(prompt, params, context_length):
    reply, tokens = Reply(), list(prompt)
    if params.score_from:
        hashes = hashes_of(prompt)
        reply.scores = [
            Token(prompt[at], token_after(hashes[at - 1], 0).logprob) for at in range(params.score_from, len(prompt))
        ]
    while len(reply.tokens) != params.max_new_tokens and len(tokens) < context_length:
        reply.tokens.append(token_after(hashes_of(tokens)[-1], params.seed))
        tokens.append(reply.tokens[-1].id)
        if tokens[-1] in params.stop_token_ids:
            reply.finish = Finish("stop")
            return reply
    reply.finish = Finish("length")
    return reply
