import itertools

import torch

from engine.device.cpu.arena import Arena


def test_tensors_are_zeroed_aligned_and_apart_across_blocks():
    arena, counts = Arena(), [1, 33, 15 << 20, 15 << 20, 7, 15 << 20, 40 << 20, 5]
    tensors = [arena.zeros(count, torch.bfloat16) for count in counts]
    assert [len(tensor) for tensor in tensors] == counts
    assert all(tensor.data_ptr() % 64 == 0 and tensor[0] == tensor[-1] == 0 for tensor in tensors)
    tensors.sort(key=torch.Tensor.data_ptr)
    assert all(a.data_ptr() + a.nbytes <= b.data_ptr() for a, b in itertools.pairwise(tensors))
