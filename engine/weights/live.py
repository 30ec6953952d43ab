"""The weights on a device, the target's and its drafter's, and how other weights take their place."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

from engine.errors import LaunchError
from engine.identity import NO_DRAFTER, NUMERICS_VERSION, Identity, digest_of, joined
from engine.machine.files import Stamp
from engine.machine.memory import return_freed_memory
from engine.parts.naming import EMBEDDING, HEAD
from engine.weights.checkpoint import Checkpoint, LazyTensor, OnRead, list_file
from engine.weights.drafter import DrafterWeights
from engine.weights.drafter_tensors import STAGED
from engine.weights.examine import examine_weights
from engine.weights.loader import Loader
from engine.weights.origin import LaunchCheckpoint, digest_of_all, stamps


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
        self.update: tuple[Path, str] | None = None  # the file and the digest, unless the weights are the launch's
        self._stamp: list[Stamp] = []
        self._launch_target = LaunchCheckpoint(loader.checkpoint, self.identity.checkpoint)
        self._launch_drafter = LaunchCheckpoint(drafter.loader.checkpoint, drafter.launch_digest) if drafter else None

    def examine(self, path: Path, on_read: OnRead) -> str:
        """The digest of a checkpoint that `load` can take. Raises LaunchError. Any thread may call it."""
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
        return _digest(target, drafter, Checkpoint.finish)

    def adopt(self, path: Path, digest: str) -> None:
        """From now on the weights are those of this file, which `examine` has passed. It does not load them."""
        self.update, self._stamp = (path, digest), stamps([path])
        self.identity = self._launched.updated(digest)
        drafter = _split(list_file(path), lambda numbers: None)[1]
        self._has_updated_drafter |= bool(self._drafter and self._drafter.tensors.fit(drafter.shapes))

    def check_sources(self, on_read: OnRead) -> None:
        """Raises LaunchError unless `load` could restore them. Any thread may call it."""
        if not self.update:
            self._launch_target.check(on_read)
        elif stamps([self.update[0]]) != self._stamp and self.examine(self.update[0], on_read) != self.update[1]:
            raise LaunchError(f"{self.update[0]} has changed")
        if self._launch_drafter and not self._has_updated_drafter:
            self._launch_drafter.check(on_read)

    def load(self, tensors: list[LazyTensor], digest: str, restores: bool, on_wait: Callable[[], object]) -> None:
        """An update's tensors, if there is one. With `restores` the device has none, so the launch's are the rest.

        The device must be idle. A failure leaves the weights mixed, and must end the process.
        """

        def on_read(numbers: int) -> None:
            self.tensors_loaded += 1
            on_wait()

        target, drafter = _split(tensors, on_read)
        target.keeps_digests = drafter.keeps_digests = restores  # otherwise they have only just been examined
        in_order = bool(self.loader.sharding.peers)  # the drafter's too, though each rank has all of it
        if tensors:
            self.loader.reload(target, in_order)
        else:
            self._launch_target.read(partial(self.loader.reload, in_order=in_order), on_read)
        if self._drafter and self._drafter.tensors.fit(drafter.shapes):
            self._drafter.replace(drafter, in_order)
        elif self._drafter and self._launch_drafter and restores:
            self._launch_drafter.read(partial(self._drafter.replace, in_order=in_order), on_read)
        if tensors and restores and _digest(target, drafter, digest_of_all) != digest:
            raise LaunchError("the staged weights have changed since they were examined")
        return_freed_memory()


def _digest(target: Checkpoint, drafter: Checkpoint, of: Callable[[Checkpoint], str]) -> str:
    return joined(of(target), of(drafter)) if drafter.shapes else of(target)


def _split(tensors: list[LazyTensor], on_read: OnRead) -> tuple[Checkpoint, Checkpoint]:
    """The target's and the drafter's."""
    drafters = [(name.removeprefix(STAGED), shape, read) for name, shape, read in tensors if name.startswith(STAGED)]
    drafter = Checkpoint(drafters, on_read)
    drafter.folder = "the drafter's update"
    return Checkpoint([each for each in tensors if not each[0].startswith(STAGED)], on_read), drafter
