"""The target's weights on a device, and how other weights take their place."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from msgspec.structs import replace

from engine.errors import LaunchError
from engine.identity import NUMERICS_VERSION, Identity, digest_of
from engine.parts.naming import EMBEDDING, HEAD
from engine.weights.checkpoint import Checkpoint, Entry, list_file
from engine.weights.loader import Loader
from engine.weights.tensors import ModelTensors


class LiveWeights:
    """New weights take the addresses of the old, a matrix at a time, so graphs and heads stay valid."""

    def __init__(self, loader: Loader, drafter_identity: str, page_size: int) -> None:
        """`loader` has loaded the decoder."""
        self.shapes = loader.config.shapes
        self.identity = Identity(
            numerics_version=NUMERICS_VERSION,
            device=loader.device.name,
            dtype=loader.device.number_format,
            page_size=page_size,
            model=digest_of(loader.config.arithmetic, sorted(self.shapes.items())),
            drafter=digest_of(drafter_identity) if drafter_identity else "none",
            grammar_libraries=", ".join(f"{name} {version(name)}" for name in ("llguidance", "xgrammar")),
            checkpoint=loader.checkpoint.finish(),
        )
        self.tensors_loaded = 0
        self._loader = loader

    def examine(self, path: Path, on_read: Callable[[int], object]) -> str:
        """The digest of a checkpoint that `replace` can take. Raises LaunchError. Any thread may call it."""
        checkpoint = Checkpoint(list_file(path), on_read)
        config, dtype = self._loader.config, self._loader.device.dtype
        tensors = ModelTensors(checkpoint, config)
        if missing := [name for name in self.shapes if name not in tensors]:
            raise LaunchError(f"{checkpoint.folder} lacks the tensor {missing[0]}")
        shapes = (
            self.shapes | {HEAD: self.shapes[EMBEDDING]} | {name: each.shape for name, each in config.fused.items()}
        )
        for name in checkpoint.shapes:
            if not (shape := shapes.get(config.naming.ours(name))):
                continue  # `finish` refuses it
            if not torch.stack(torch.aminmax(checkpoint.weight(name, *shape))).to(dtype).isfinite().all():
                raise LaunchError(f"{name} has values that are not finite in {str(dtype).removeprefix('torch.')}")
        if not self._loader.has_own_head and self._loader.heads_differ(tensors):
            raise LaunchError(f"{HEAD} differs from {EMBEDDING}, but the model ties them")
        return checkpoint.finish()

    def replace(self, tensors: list[Entry], digest: str, on_wait: Callable[[], object]) -> None:
        """The device must be idle. A failure leaves the weights mixed, and must end the process."""

        def on_read(numbers: int) -> None:
            self.tensors_loaded += 1
            on_wait()

        checkpoint = Checkpoint(tensors, on_read)
        checkpoint.keeps_digests = False
        self._loader.reload(checkpoint)
        self.identity = replace(self.identity, checkpoint=digest)
