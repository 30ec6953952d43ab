"""A tiny mixture of experts, whose first layer is dense, and the rows that it must give."""

import random

from engine.families.config import load_config
from engine.parts.routing_layout import RoutingLayout
from engine.request import SamplingParams
from tests.engines import replies_of

FAMILY, LAYERS, TOP_K = "glm4 moe", 3, 3
LONG = {"max_position_embeddings": 65536}  # room for a request that is still running when a test needs it to be


def prompt_of(seed, length=50):
    return random.Random(seed).choices(range(256), k=length)


def alone(model, *token_lists):
    """The rows of all but the last token of each, from an engine of one rank that only computes them as prompts."""
    jobs = [(tokens, SamplingParams(0, experts_from=0)) for tokens in token_lists]
    layout, replies = RoutingLayout.of(load_config(model)), replies_of(model, jobs, max_total_tokens=66000)
    return [layout.unpack(reply.experts, len(reply.experts)).tolist() for reply in replies]
