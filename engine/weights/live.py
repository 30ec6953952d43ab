"""The weights on a device, the target's and its drafter's, and how other weights take their place."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from engine.errors import LaunchError
from engine.identity import NO_DRAFTER, NUMERICS_VERSION, Identity, digest_of, joined
from engine.parts.naming import EMBEDDING, HEAD
from engine.weights.checkpoint import Checkpoint, Entry, OnRead, list_file
from engine.weights.drafter import DrafterWeights
from engine.weights.drafter_tensors import STAGED
from engine.weights.examine import examine_weights
from engine.weights.loader import Loader


class LiveWeights:
    """New weights take the addresses of the old, a matrix at a time, so graphs and heads stay valid."""

    def __init__(self, loader: Loader, drafter: DrafterWeights | None, page_size: int) -> None:
        """`loader` has loaded the decoder."""
        self.shapes = loader.config.shapes
        self.drafter_tensors = drafter.tensors if drafter else None
        self.identity = Identity(
            numerics_version=NUMERICS_VERSION,
            device=loader.device.name,
            dtype=loader.number_format,
            page_size=page_size,
            model=digest_of(loader.config.arithmetic, sorted(self.shapes.items())),
            drafter=joined(digest_of(drafter.tensors.arithmetic), drafter.launch_digest) if drafter else NO_DRAFTER,
            grammar_libraries=", ".join(f"{name} {version(name)}" for name in ("llguidance", "xgrammar")),
            checkpoint=loader.checkpoint.finish(),
        )
        self.tensors_loaded = 0
        self.loader, self._drafter, self._launched = loader, drafter, self.identity
        self._has_updated_drafter = False

    def examine(self, path: Path, on_read: Callable[[int], object]) -> str:
        """The digest of a checkpoint that `replace` can take. Raises LaunchError. Any thread may call it."""
        target, drafter = _split(list_file(path), on_read)
        tensors = examine_weights(target, self.loader, self.shapes, {HEAD: self.shapes[EMBEDDING]})
        if not self.loader.has_own_head and self.loader.heads_differ(tensors):
            raise LaunchError(f"{HEAD} differs from {EMBEDDING}, but the model ties them")
        if self._drafter and self._drafter.tensors.fit(drafter.shapes):
            self._drafter.examine(drafter)
        elif self._has_updated_drafter:  # a worker that joined later would lack this one
            raise LaunchError("the drafter has been updated, so this update needs its tensors too")
        else:  # it has none, or the fleet has been launched again without that drafter
            for name, shape in drafter.shapes.items():
                drafter.tensor(name, *shape)
        return joined(target.finish(), drafter.finish()) if drafter.shapes else target.finish()

    def replace(self, tensors: list[Entry], digest: str, on_wait: Callable[[], object]) -> None:
        """The device must be idle. A failure leaves the weights mixed, and must end the process."""

        def on_read(numbers: int) -> None:
            self.tensors_loaded += 1
            on_wait()

        target, drafter = _split(tensors, on_read)
        target.keeps_digests = drafter.keeps_digests = False
        self.loader.reload(target)
        if self._drafter and self._drafter.tensors.fit(drafter.shapes):
            self._drafter.replace(drafter)
            self._has_updated_drafter = True
        self.identity = self._launched.updated(digest)


def _split(tensors: list[Entry], on_read: OnRead) -> tuple[Checkpoint, Checkpoint]:
    """The target's and the drafter's."""
    drafters = [(name.removeprefix(STAGED), shape, read) for name, shape, read in tensors if name.startswith(STAGED)]
    drafter = Checkpoint(drafters, on_read)
    drafter.folder = "the drafter's update"
    return Checkpoint([each for each in tensors if not each[0].startswith(STAGED)], on_read), drafter
