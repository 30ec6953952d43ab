"""Where weights were read from, so that they can be read again once their memory has been released."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from engine.errors import LaunchError
from engine.machine.files import Stamp, stamp_of
from engine.weights.checkpoint import Checkpoint, OnRead
from engine.weights.files import weight_files


def stamps(files: Iterable[Path]) -> list[Stamp]:
    """Raises LaunchError."""
    try:
        return list(map(stamp_of, files))
    except OSError as error:
        raise LaunchError(f"cannot read {error.filename}: {error.strerror}") from None


def digest_of_all(checkpoint: Checkpoint) -> str:
    """It reads the tensors that nobody has, such as a tied head."""
    for name in checkpoint.unread:
        checkpoint.tensor(name, *checkpoint.shapes[name])
    return checkpoint.finish()


class LaunchCheckpoint:
    """A trainer may have saved over it since. Its methods raise LaunchError if so."""

    def __init__(self, loaded: Checkpoint, digest: str) -> None:
        self._folder, self._digest = Path(loaded.folder), digest
        self._names: Collection[str] = loaded.shapes.keys() - loaded.unread
        self._stamp = stamps(weight_files(self._folder))

    def check(self, on_read: OnRead) -> None:
        """Quick, unless its files have been touched."""
        try:
            if (stamp := stamps(weight_files(self._folder))) != self._stamp:
                self.read(lambda checkpoint: None, on_read)
                self._stamp = stamp
        except LaunchError as error:
            raise LaunchError(f"{error}; put them back, or first update all of those weights") from None

    def read(self, load: Callable[[Checkpoint], object], on_read: OnRead) -> None:
        checkpoint = Checkpoint(self._folder, on_read)
        checkpoint.drop(lambda name: name not in self._names)
        load(checkpoint)
        if digest_of_all(checkpoint) != self._digest:
            raise LaunchError(f"{self._folder} no longer holds the weights that were launched from it")
