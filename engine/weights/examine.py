"""Checks an update before any of it is loaded."""

from collections.abc import Mapping

import torch

from engine.errors import LaunchError
from engine.parts.naming import Shape
from engine.parts.scheme import CODES
from engine.weights.checkpoint import Checkpoint
from engine.weights.loader import Loader
from engine.weights.tensors import ModelTensors


def examine_weights(
    checkpoint: Checkpoint, loader: Loader, required: Mapping[str, Shape], optional: Mapping[str, Shape]
) -> ModelTensors:
    """Reads each tensor that it knows, so that `Checkpoint.finish` refuses the rest. Raises LaunchError."""
    config, dtype = loader.config, loader.device.dtype
    tensors = ModelTensors(checkpoint, config)
    if missing := [name for name in required if name not in tensors]:
        raise LaunchError(f"{checkpoint.folder} lacks the tensor {missing[0]}")
    shapes = {**required, **optional} | {name: each.shape for name, each in config.fused.items()}
    loader.check_quantized(tensors)
    for name in checkpoint.shapes:
        ours, role = config.place_of(name)
        if not (shape := shapes.get(ours)) or role != CODES or tensors.is_quantized(ours):
            continue
        if not torch.stack(torch.aminmax(checkpoint.weight(name, *shape))).to(dtype).isfinite().all():
            raise LaunchError(f"{name} has values that are not finite in {str(dtype).removeprefix('torch.')}")
    return tensors
