"""Keeps streams from ending, so that a disturbance finds them open however busy the machine is.

Only the fork server of these tests imports it. While the file in PAIRS_HOLD exists, a row that has HELD_AT tokens sits
out each step, as it does when a step is full. Until then it runs freely.
"""

import os

from engine.schedule.scheduler import Scheduler
from tests.pairs.streams import HELD_AT

_decode = Scheduler._decode


def _decode_unless_held(self, table, *budgets):
    is_far = len(table.seq.tokens) - table.seq.request.prompt_length >= HELD_AT
    return None if is_far and os.path.exists(os.environ["PAIRS_HOLD"]) else _decode(self, table, *budgets)


Scheduler._decode = _decode_unless_held
