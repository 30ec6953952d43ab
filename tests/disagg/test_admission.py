"""A resumed request's grammar catches up without keeping its rank from the routers."""

from concurrent.futures import Future
from unittest.mock import MagicMock, Mock

import pytest

from disagg.workers.admission import Admission
from engine.grammar.errors import MatcherLostError
from engine.request import Grammar, Request, SamplingParams
from engine.schedule.constraint import GIVE_BACK


class Slow:
    """Each token takes 30 ms of its own clock."""

    def __init__(self):
        self.seen = []
        self.scheduler = Mock(**{"limits.context_length": 100, "take_outputs.return_value": []})
        self.admission = Admission(self.scheduler, self.compile, 50, lambda: 0.03 * len(self.seen))

    def compile(self, _):
        (future := Future()).set_result(Mock(advance=self.seen.extend))
        return future

    def submit(self, id, resumed, attempt=0):
        params = SamplingParams(20, grammar=Grammar("regex", "a*", (1,)))
        self.admission.submit(Request(id, [0, *resumed], 1, params, attempt=attempt))

    def advance(self):
        self.admission.advance()
        return [each.id for each in self.admission.take_outputs() if not each.finish]


def test_resumed_requests_take_short_turns_and_new_ones_do_not_wait():
    rank = Slow()
    for id, resumed in ("long", [10, 11, 12, 13, 14]), ("short", [20, 21]), ("new", []):
        rank.submit(id, resumed)
    assert (rank.advance(), rank.seen) == (["new"], [10, 11])
    assert [rank.advance() for _ in range(3)] == [["short"], [], ["long"]]
    assert rank.seen == [10, 11, 20, 21, 12, 13, 14] and not rank.admission.compiling


def test_a_request_that_comes_again_starts_its_grammar_again():
    rank = Slow()
    for _ in range(2):
        rank.submit("one", [10, 11, 12])
        assert rank.advance() == []
    assert (rank.advance(), rank.seen) == (["one"], [10, 11, 10, 11, 12])


@pytest.mark.parametrize("attempt", [0, 1])
def test_a_request_whose_matcher_is_lost_is_given_back_only_once_without_progress(attempt):
    rank = Slow()
    rank.seen = MagicMock(**{"extend.side_effect": MatcherLostError})
    rank.submit("one", [10], attempt)
    rank.admission.advance()
    (output,) = rank.admission.take_outputs()
    assert output.finish.reason == "error" and (output.finish is GIVE_BACK) == (attempt == 0)
