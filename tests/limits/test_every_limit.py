"""Each limit in the docs, at its real value: within it a thing works, and past it is refused and harms nothing."""

import re
import threading
from contextlib import ExitStack

import pytest

from tests.limits import (
    adapters,
    bodies,
    clocks,
    devices,
    drafting,
    etcd,
    fleets,
    grammars,
    memory,
    ranks,
    replies,
    scheduling,
    stores,
    training,
    waits,
)
from tests.limits.case import WORKS, flag_limits, listed_limits
from tests.limits.rigs import Rigs, capped

MODULES = bodies, replies, grammars, fleets, adapters, etcd, ranks, scheduling, drafting, memory, stores, training
MODULES += devices, clocks, waits
CASES = [case for module in MODULES for case in module.CASES]


@pytest.fixture(scope="module")
def rigs(tiny, tmp_path_factory):
    with Rigs(tiny, tmp_path_factory.mktemp("limits")) as rigs:
        rigs.waits = rigs.enter_context(waits.begun_waits(rigs))
        yield rigs


def test_every_limit_in_the_reference_has_a_case():
    assert (listed_limits() | flag_limits()).keys() == {case.limit for case in CASES if "#" not in case.limit}
    assert all(isinstance(case.value, int | float) for case in CASES)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.limit}: {case.shape}")
def test_a_limit_holds_on_both_sides(rigs, case):
    with getattr(rigs, case.rig)() as (rig, stacks), ExitStack() as caps:
        caps.callback(threading.stack_size, threading.stack_size(0))  # an earlier grammar compiler has raised it
        for pid, mebibytes in stacks.items():
            caps.enter_context(capped(pid, case.mebibytes + mebibytes))
        within, past = case.trial(rig, limit := case.value)
    assert within == WORKS
    assert re.search(case.refusal.replace("#", rf"({limit}|{limit:,})\b"), past), past
