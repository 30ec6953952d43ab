"""NGRAM: drafts what followed the last time that a request's latest tokens appeared in it."""

from functools import partial

from engine.cache.future_map import FutureMap
from engine.cache.workspace import Workspace
from engine.layers.decoder import Decoder
from engine.spec.drafter import Drafter, DrafterSource, Pass

SHORTEST_MATCH = 2
LONGEST_MATCH = 8


class NgramDrafter(Drafter):
    def __init__(self, space: Workspace) -> None:
        self._space = space

    def passes(self, futures: FutureMap, steps: int) -> list[Pass]:
        lookup, batch = self._space.device.lookup_drafts, self._space.batch
        if not steps:
            return []
        return [partial(lookup, batch.rows, batch.spans, futures.slots, steps, SHORTEST_MATCH, LONGEST_MATCH)]


class NgramSource(DrafterSource):
    def load(self, target: Decoder) -> Drafter:
        return NgramDrafter(target.space)
