"""Gates, multipliers, caps and routers on the cuda device, by the checks that the other devices pass."""

import pytest
import torch

from tests.engine.device import test_activations as activations
from tests.engine.device import test_mixtures as mixtures


@pytest.mark.parametrize("activation", [None, *activations.GATES], ids=str)
def test_linear_with_a_bias_a_gate_and_a_scale(any_cuda, activation):
    activations.check_linear(any_cuda, activation)


@pytest.mark.parametrize("factor, options", activations.MULTIPLY_CASES, ids=str)
def test_multiply(any_cuda, factor, options):
    activations.check_multiply(any_cuda, factor, options)


@pytest.mark.parametrize("check", [activations.check_extremes, activations.check_norm_that_adds, mixtures.check_groups])
def test_a_formula_holds(any_cuda, check):
    check(any_cuda)


@pytest.mark.parametrize("scoring", mixtures.SCORINGS)
@pytest.mark.parametrize("normalise", [False, True])
def test_routing_matches_the_reference(any_cuda, reference, scoring, normalise):
    mixtures.check_routing(any_cuda, reference, mixtures.SCORINGS[scoring], normalise)


@pytest.mark.parametrize("activation, biased", mixtures.EXPERT_CASES, ids=str)
def test_experts_match_the_reference(any_cuda, any_twin, activation, biased):
    mixtures.check_experts(any_cuda, any_twin, activation, biased, error=torch.finfo(any_cuda.dtype).eps / 2)
