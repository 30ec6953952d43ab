"""What a rank does when an adapter cannot be had."""

from types import SimpleNamespace

import pytest

from baton.sim.cluster import Cluster
from baton.sim.layout import Layout, Workers
from baton.sim.models import VOCAB
from disagg import wire
from disagg.routing.record import Submission
from disagg.workers.adapters import AdapterShelf
from engine.errors import LaunchError
from engine.limits import Limits
from engine.request import SamplingParams
from engine.settings import Settings


class Shelf(AdapterShelf):
    def __init__(self):
        self.downloads, self.closed = [], []
        super().__init__(self._begin, self.closed.append)

    def _begin(self, staging):
        file = staging.file
        self.downloads.append(SimpleNamespace(file=file, result=None, advance=lambda now: None, close=lambda: None))
        return self.downloads[-1]

    def end(self, state, digest="", error=""):
        self.advance(state, (), 0)
        self.downloads[-1].result = wire.Prepared(self.downloads[-1].file, digest, error)
        self.advance(state, (), 0)


def test_a_second_attempt_at_one_content_gets_a_verdict_of_its_own():
    shelf = Shelf()
    shelf.end(first := wire.State(1, ticket="a/1"), error="disk full")
    shelf.advance(first, (), 0)
    assert shelf.verdict == wire.Prepared("a/1", error="disk full") and len(shelf.downloads) == 1
    shelf.end(wire.State(3, ticket="a/2"), digest="a")
    assert shelf.verdict == wire.Prepared("a/2", "a")
    shelf.advance(wire.State(4), (), 0)
    assert (shelf.verdict, shelf.closed) == (None, ["a"])


def test_a_rank_ends_rather_than_serve_a_damaged_file():
    with pytest.raises(LaunchError, match="the adapter 'sql': its file is damaged"):
        (shelf := Shelf()).end(state := wire.State(1, adapters={"sql": "a"}), digest="b")
    assert shelf.closed == ["b"] and not shelf.has_those_of(state)


def test_a_new_rank_fetches_few_at_once_and_first_what_a_request_waits_for():
    (shelf := Shelf()).advance(wire.State(1, adapters=dict(zip("abcde", "abcde", strict=True))), ["z"], 0)
    assert [each.file for each in shelf.downloads] == ["z", "a"]


def test_a_request_whose_adapter_is_lost_fails_alone():
    workers = (Workers("null", 1, Limits(context_length=64, pages=64, page_size=4, rows=4, step_tokens=64)),)
    with Cluster(Layout(workers, Settings(), vocab_size=VOCAB), checked=True) as cluster:
        lost, unloaded, base = (
            cluster.fleet.submit(Submission(f"r{id}", [1, 2], SamplingParams(3, adapter=id))) for id in ("-1", "2", "")
        )
        cluster.clock.run(deadline=2.0)
    assert (lost.tokens, lost.finish.reason) == ([], "error") and "adapter: bad checkpoint" in lost.finish.message
    assert unloaded.finish.reason == base.finish.reason == "length" and unloaded.tokens != base.tokens
