"""The kernels for experts and grammar masks, on each tier, against the reference device."""

import pytest
import torch

from engine.device.buffers import INT, Routing
from engine.device.cpu import CpuDevice
from engine.device.cpu.library import available_tiers
from engine.device.reference import ReferenceDevice

TOKENS, LIVE, EXPERTS, PER_TOKEN, WIDTH = 12, 11, 7, 3, 37


@pytest.fixture(params=available_tiers())
def devices(request):
    both = CpuDevice(threads=3, tier=request.param), ReferenceDevice()
    yield both
    for device in both:
        device.close()


def finish(device):
    assert device.forward_stream.record().wait(30)


@pytest.mark.parametrize("normalise", [True, False])
def test_routing_and_combining(devices, normalise):
    torch.manual_seed(0)
    logits, x, count = torch.randn(TOKENS, EXPERTS) * 3, torch.randn(TOKENS, WIDTH), torch.tensor([LIVE], dtype=INT)
    logits[1], logits[2, 0], logits[3] = 0.5, torch.nan, torch.nan  # ties, and a pooled row that no rank has filled
    results = []
    for device in devices:
        routing, outputs, rows = Routing(device.zeros, TOKENS, EXPERTS, PER_TOKEN), torch.zeros(99, WIDTH), x * 0
        device.route(routing, logits, normalise, count)
        for expert in range(EXPERTS):  # each expert gives its input back, scaled
            routed = routing.counts[expert : expert + 1]
            device.gather(rows, x * expert, routing.tokens[expert], routed)
            device.scatter(outputs, rows, routing.slots[expert], routed)
        device.combine(total := x.clone(), outputs, routing, count)
        finish(device)
        results.append((routing, total))
    (ours, our_total), (theirs, their_total) = results
    for name in ("tokens", "slots", "counts", "offsets", "choices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    finite = [0, 1, *range(4, TOKENS)]
    torch.testing.assert_close(our_total[finite], their_total[finite], atol=1e-5, rtol=1e-5)
    assert torch.equal(our_total[LIVE:], x[LIVE:])


def test_masks(devices):
    torch.manual_seed(0)
    logits, allowed = torch.randn(5, 77), torch.randint(-(2**31), 2**31, (3, 3)).int()
    outputs, count = torch.tensor([3, 0, 4], dtype=INT), torch.tensor([2], dtype=INT)
    expected = logits.clone()
    for mask, output in enumerate((3, 0)):
        expected[output, [id for id in range(77) if not int(allowed[mask, id // 32]) >> id % 32 & 1]] = -torch.inf
    for device in devices:
        device.restrict(masked := logits.clone(), allowed, outputs, count)
        finish(device)
        assert torch.equal(masked, expected)
