"""The recurrent layers on the cuda device, by the checks that the other devices pass. A GPU takes real shapes too."""

import pytest

from engine.device.memory import lazy_zeros
from tests.engine.device import test_recurrence as recurrence
from tests.engine.device.cuda.target import ON_GPU
from tests.engine.device.support import same_bits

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


@pytest.mark.skipif(ON_GPU, reason="it takes host memory that is never touched")
@pytest.mark.slow
def test_a_span_may_reach_past_2_to_the_31_numbers(any_cuda):
    def far_apart(x):
        return lazy_zeros((len(x), 1 << 30), x.dtype)[:, : x.shape[1]].copy_(x)

    layer = recurrence.Layer(SHAPES[1], 3, 4)
    assert same_bits(layer.whole(any_cuda), layer.start(any_cuda.device).step((0, 0, 3), place=far_apart)[0])


@pytest.mark.parametrize("size, weights, gated", recurrence.NORMS)
def test_group_norm(any_cuda, size, weights, gated):
    recurrence.check_group_norm(any_cuda, size, weights, gated)
