"""One file for each back end, so that `--dist loadfile` spreads the cases."""

import pytest

from tests.pairs.factors import cases


@pytest.mark.slow
@pytest.mark.parametrize("case", cases("zmq"), ids=str)
def test_replies_are_those_of_the_plain_run(trial, case):
    trial.run(case)
