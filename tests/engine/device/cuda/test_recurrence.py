"""The recurrent layers on the cuda device, by the checks that the other devices pass. A GPU takes real shapes too."""

import pytest

from tests.engine.device import test_recurrence as recurrence
from tests.engine.device.cuda.target import ON_GPU

SHAPES = recurrence.SHAPES + recurrence.REAL_SHAPES * ON_GPU
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@each_shape
@pytest.mark.slow
def test_it_matches_the_reference(any_cuda, reference, shape):
    recurrence.check_reference(any_cuda, reference, shape, 100 if ON_GPU else 9)


@each_shape
@pytest.mark.slow
def test_spans_and_snapshots_change_no_bit(any_cuda, shape):
    recurrence.check_chunks_and_snapshots(any_cuda, shape, *((1203, 16) if ON_GPU else ()))


@each_shape
@pytest.mark.slow
def test_drafts_leave_no_trace(any_cuda, shape):
    recurrence.check_drafts(any_cuda, shape)


@pytest.mark.parametrize("size, weights, gated", recurrence.NORMS)
def test_group_norm(any_cuda, size, weights, gated):
    recurrence.check_group_norm(any_cuda, size, weights, gated)
