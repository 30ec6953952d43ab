from dataclasses import replace

import pytest
import torch

from tests.engine.device.low_rank_cases import INPUTS, WIDTHS, check_gated, check_products, low_rank
from tests.engine.device.support import count_of, finish


def test_each_row_gets_its_own_adapters_product(open_kind, kind):
    check_products(open_kind(kind), 47)


def test_a_delta_comes_before_the_activation(open_kind, kind):
    check_gated(open_kind(kind))


def test_factors_outside_their_slot_are_an_error(cpu):
    delta, _ = low_rank(cpu, [2])
    cut = replace(delta, factors=delta.factors[:, :-1])
    cpu.add_low_rank(torch.zeros(1, sum(WIDTHS)), torch.zeros(1, INPUTS), cut, count_of(1))
    with pytest.raises(RuntimeError, match="factors are out of range"):
        finish(cpu)
