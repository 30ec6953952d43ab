"""Latent attention and its indexer on the cuda device."""

import pytest
import torch

from engine.device.cuda.kernels import indexer, latent
from tests.engine.device import test_latent as shared
from tests.engine.device.cuda.target import DTYPES, ON_GPU, THOROUGH
from tests.engine.device.test_latent import Case

pytestmark = pytest.mark.slow
each_dtype = pytest.mark.parametrize("cuda", DTYPES if THOROUGH else DTYPES[:1], indirect=True)

CASES = [*shared.CASES, Case(128, 512, 64, length=3000), Case(64, 512, 64, length=5000, top_k=2048)]


@each_dtype
@pytest.mark.parametrize("case", CASES if ON_GPU else shared.CASES, ids=str)
def test_attention_matches_the_reference_and_its_bits_are_a_tokens_own(cuda, twin, case):
    crowd = min(case.length - 65, 200) if ON_GPU else 3
    shared.check_attention(cuda, twin, case, torch.finfo(cuda.dtype).eps, crowd)


@each_dtype
@pytest.mark.parametrize("case", shared.CASES[1:3], ids=str)
def test_a_token_that_finds_no_room_for_its_parts_gets_the_same_bits(cuda, case, monkeypatch):
    layer, tokens = shared.Layer(cuda, case), [(0, case.length - 1)]
    split = layer.attend(tokens)
    monkeypatch.setattr(latent, "_PART_BYTES", 0)
    assert torch.equal(layer.attend(tokens), split)


@each_dtype
@pytest.mark.parametrize("case", shared.SELECTIONS, ids=str)
def test_the_best_positions_are_selected_and_the_first_of_equals(cuda, twin, case, monkeypatch):
    shared.check_selection_is_a_tokens_own(cuda, twin, case)
    monkeypatch.setattr(indexer, "_RANK_BYTES", 3 * 4 * case.length)  # so that tokens go in waves
    shared.check_selection(cuda, case)


@each_dtype
@pytest.mark.parametrize("shape", shared.BY_HEAD, ids=str)
def test_each_head_has_its_own_matrix(cuda, twin, shape):
    shared.check_linear_by_head(cuda, twin, shape, torch.finfo(cuda.dtype).eps)


def test_rotation_and_the_layer_norm_match_the_reference(any_cuda, any_twin):
    shared.check_rotation_and_norm(any_cuda, any_twin)
