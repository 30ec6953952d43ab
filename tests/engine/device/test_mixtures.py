"""Routers and experts. Each `check_` takes any device, and some the reference device to compare it with."""

import math

import pytest
import torch
from torch.testing import assert_close

from engine.activation import GELU_TANH, SILU, SQUARED_RELU
from engine.device.buffers import Routing, Scoring
from engine.device.memory import lazy_zeros
from engine.weights.rounding import rounded
from tests.engine.device.support import column_slice, count_of, finish, same_bits
from tests.engine.device.test_activations import CLAMPED

EXPERTS, PER_TOKEN, WIDTH, INNER = 20, 3, 70, 41
_BY_EXPERT = torch.rand(EXPERTS, generator=torch.Generator().manual_seed(3))
SCORINGS = {
    "scaled softmax": Scoring(scale=0.22, expert_scales=_BY_EXPERT),
    "sigmoid": Scoring(sigmoid=True),
    "biased": Scoring(sigmoid=True, bias=_BY_EXPERT - 0.9),
    "grouped": Scoring(sigmoid=True, bias=_BY_EXPERT / 4, groups=5, kept_groups=2, scale=2.5),
}
# An activation, and whether there are biases.
EXPERT_CASES = [(SILU, False), (GELU_TANH, False), (CLAMPED, True), (SQUARED_RELU, True)]


def routed(device, logits, normalise=True, per_token=PER_TOKEN, **options):
    routing = Routing(lazy_zeros, len(logits), logits.shape[1], per_token)
    device.route(routing, column_slice(logits), normalise, count_of(len(logits)), **options)
    finish(device)
    return routing


def experts_of(routing):
    return torch.bucketize(routing.choices, routing.offsets[1:], right=True)


def check_routing(device, reference, scoring, normalise):
    logits = torch.randn(300, EXPERTS) * 2
    logits[1], logits[2, 0], logits[3], logits[4] = 0.5, math.nan, math.nan, -200
    ours, theirs = (routed(each, logits, normalise, scoring=scoring) for each in (device, reference))
    for name in ("tokens", "slots", "counts", "offsets", "choices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    finite = logits.isfinite().all(dim=1)
    assert_close(ours.weights[finite], theirs.weights[finite], atol=1e-15, rtol=1e-5)
    assert same_bits(routed(device, logits[77:78], normalise, scoring=scoring).weights[0], ours.weights[77])


def check_groups(device):
    scores = torch.tensor(
        [
            [0.9, 0.1, 0.1, 0.6, 0.5, 0.2, 0.1, 0.1, 0.1],  # the best expert's group loses
            [0.1, 0.1, 0.1, 0.4, 0.4, 0.4, 0.4, 0.4, 0.1],  # of equal groups and experts, the first win
            [0.5, 0.5, 0.1, 0.1, 0.1, 0.1, 0.6, 0.1, 0.3],  # the bias chooses, and does not weigh
        ]
    )
    scoring = Scoring(True, torch.tensor([0] * 8 + [0.2]), groups=3, kept_groups=1, scale=2.0)
    routing = routed(device, scores.logit(), per_token=2, scoring=scoring)
    assert experts_of(routing).tolist() == [[3, 4], [3, 4], [6, 8]]
    assert_close(routing.weights, 2 * torch.tensor([[6 / 11, 5 / 11], [1 / 2, 1 / 2], [2 / 3, 1 / 3]]))


class Mixture:
    def __init__(self, activation, biased, tokens, formats=(None, None)):
        self.formats = formats  # of the two matrices
        self.activation, self.x, self.logits = activation, torch.randn(tokens, WIDTH), torch.randn(tokens, EXPERTS)
        self.x = self.x.bfloat16().float()  # so that a device that rounds its inputs loses nothing
        self.logits[:, 2], self.logits[:, 7] = 9, -9  # one expert takes every token, and one takes none
        halves = 1 + activation.gated
        self.gate_ups = torch.randn(EXPERTS, halves, INNER, WIDTH) / 8
        self.downs = torch.randn(EXPERTS, WIDTH, INNER) / 6
        self.biases = (torch.randn(EXPERTS, halves * INNER), torch.randn(EXPERTS, WIDTH)) if biased else None

    def run(self, device, tokens=slice(None), ranks=1):
        """Each token's slots, then their weighted sum. Ranks take equal runs of the experts."""
        x, routing = column_slice(self.x[tokens]), routed(device, self.logits[tokens])
        room, count = len(self.x), count_of(len(x))
        slots = column_slice(torch.full((room * PER_TOKEN + 1, WIDTH), 7.0))
        for own in torch.arange(EXPERTS).chunk(ranks):
            experts = {i: self._packed(device, i) for i in own.tolist()}
            biases = self.biases and tuple(each[own] for each in self.biases)
            spare = torch.zeros(room, WIDTH), torch.zeros(room, INNER)
            device.run_experts(slots, x, experts, routing, spare, count, self.activation, biases)
        device.combine(total := torch.full(x.shape, math.nan), slots, routing, count, add=False)
        finish(device)
        assert (slots[len(x) * PER_TOKEN :] == 7).all() and slots._base[:, -4:].isnan().all()
        return torch.cat([slots[routing.choices].flatten(1), total], dim=1)

    def _packed(self, device, expert):
        def pack(matrices, format):
            order = torch.arange(matrices.shape[-1]).roll(expert).int() if format and format.ordered else None
            return device.pack(*(rounded(each, format, order) if format else each for each in matrices))

        return pack(self.gate_ups[expert], self.formats[0]), pack(self.downs[expert, None], self.formats[1])


def check_experts(device, reference, activation, biased, error, tokens=30, formats=(None, None)):
    """`error` is relative, for a device that rounds what the down matrix reads."""
    mixture = Mixture(activation, biased, tokens, formats)
    got, expected = mixture.run(device), mixture.run(reference)
    assert ((got - expected).norm(dim=1) < error * expected.norm(dim=1)).all()
    assert same_bits(mixture.run(device, slice(5, 6)), got[5:6])
    assert same_bits(mixture.run(device, slice(9, 23), ranks=2), got[9:23])


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("normalise", [False, True])
def test_routing_matches_the_reference(cpu, reference, scoring, normalise):
    check_routing(cpu, reference, SCORINGS[scoring], normalise)


def test_groups_rank_by_their_two_best_experts(open_kind, kind):
    check_groups(open_kind(kind))


@pytest.mark.parametrize("options", [{"bias": _BY_EXPERT}, {"groups": 2}, {"sigmoid": True, "kept_groups": 2}])
def test_a_scoring_without_a_meaning_is_refused(options):
    with pytest.raises(ValueError, match="router"):
        Scoring(**options)


@pytest.mark.parametrize("activation, biased", EXPERT_CASES, ids=str)
@pytest.mark.parametrize("quantized", [False, True])
def test_experts_match_the_reference(open_kind, tier, activation, biased, quantized):
    device, reference = (open_kind(kind, quantized=quantized) for kind in (tier, "reference"))
    check_experts(device, reference, activation, biased, error=2**-8)


def test_the_reference_gives_each_expert_its_own_biases(reference):
    mixture = Mixture(CLAMPED, biased=True, tokens=4)
    mixture.downs[:] = 0
    got, chosen = mixture.run(reference, ranks=2), experts_of(routed(reference, mixture.logits))
    assert torch.equal(got[:, :-WIDTH], mixture.biases[1][chosen].flatten(1))


@pytest.mark.parametrize("quantized", [False, True])
def test_an_expert_gives_the_same_bits_with_any_threads_and_on_any_tier(open_kind, tier, quantized):
    mixture = Mixture(CLAMPED, biased=True, tokens=230)  # enough for several groups of blocks
    expected = mixture.run(open_kind("portable", 1, quantized))
    for threads, live in [(2, 230), (3, 197), (5, 2)]:
        assert same_bits(mixture.run(open_kind(tier, threads, quantized), slice(live)), expected[:live])


def test_a_layer_of_experts_is_one_launch(cpu):
    cpu.forward_stream.take_kernel_times()
    Mixture(SILU, biased=False, tokens=1).run(cpu)
    assert [name for name, *_ in cpu.forward_stream.take_kernel_times()] == ["route", "run_experts", "combine"]
