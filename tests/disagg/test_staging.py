"""Tickets are on the wire and in etcd, so their text never changes."""

import msgspec
import pytest

from disagg.routing.desired import Desired
from disagg.staging import MemoryCheck, StagedAdapter, StagedWeights


@pytest.mark.parametrize(
    ("ticket", "staging"),
    [
        ("0f", StagedWeights("0f")),
        ("0f/17", StagedAdapter("0f", 17)),
        ("memory check:kv_cache:17", MemoryCheck("kv_cache", 17)),
        ("memory check::17", MemoryCheck(None, 17)),
        ("memory check:graphs:17", StagedWeights("memory check:graphs:17")),
    ],
)
def test_a_stored_ticket_names_what_is_staged(ticket, staging):
    state = msgspec.convert({"staging": ticket}, Desired).state
    assert (state.staging, staging.ticket, state.files) == (staging, ticket, {staging.file} - {None})
