"""The output folder, and the unfinished job inside it. Files appear whole or not at all."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from msgspec import Meta, Struct

from engine.errors import LaunchError
from engine.families.config import read_json
from engine.machine.files import opened, try_lock, write_whole
from engine.weights.torch_file import TorchFileError, read_torch_file

STATE_VERSION = 2  #: An unfinished training job (`version` in `baton-training/state.json`)
_WORK = "baton-training"
_Count = Annotated[int, Meta(ge=0, lt=2**62)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class State(Struct, kw_only=True):
    """All that a job has done. A file that it does not name was never finished, and is overwritten."""

    version: int = STATE_VERSION
    kind: str
    prompts: str  # a digest of the token ids of the user's; empty if the model writes them
    model: str = ""  # the engine's identity, once the model has been loaded
    held_out: list[Annotated[list[_Count], Meta(min_length=1)]] = []
    seconds: _Seconds = 0.0  # spent in all
    generation_seconds: _Seconds = 0.0
    tasks: _Count = 0
    reply_tokens: _Count = 0
    first_shard: _Count = 0  # earlier ones have made room
    first_fresh_shard: _Count = 0  # from here on, they are this round's
    shards: _Count = 0
    generated: _Share = 0.0  # how far each half of the job is
    trained: _Share = 0.0
    generating: bool = True

    def __post_init__(self) -> None:
        if not self.first_shard <= self.first_fresh_shard <= self.shards or 0 < self.shards == self.first_shard:
            raise ValueError("its shards are out of order")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self._work = path, path / _WORK
        self.checkpoint, self._state = self._work / "trainer.pt", self._work / "state.json"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Refuses a folder that holds anything but an unfinished job, or that another job is using."""
        # Without a state, a work folder beside other files is what a job left that was killed as it cleaned up.
        holds_more = self.path.is_file() or any(each != self._work for each in self.path.glob("*"))
        if holds_more and not self._state.exists():
            raise LaunchError(f"--output {self.path} exists and holds no unfinished job; name a new or empty folder")
        self._work.mkdir(parents=True, exist_ok=True)
        with opened(self._work) as lock:
            if not try_lock(lock, self._work, fcntl.LOCK_EX):
                raise LaunchError(f"another train-draft is writing to {self.path}")
            yield

    def resume(self, kind: str, prompts: str) -> State:
        """The saved state, or a new one."""
        if not self._state.exists():
            return State(kind=kind, prompts=prompts)
        raw = read_json(self._state)
        if raw.get("version") == 1:  # its digest is of token ids that the same prompts may no longer get
            raw |= {"version": 2} | ({"prompts": prompts} if prompts and raw.get("prompts") else {})
        if raw.get("version") != STATE_VERSION:
            raise self.mismatch(f"has format version {raw.get('version')}, and we read {STATE_VERSION}")
        try:
            state = msgspec.convert(raw, State)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.mismatch(f"is damaged ({error})") from None
        if state.kind != kind:
            raise self.mismatch(f"trains a head of the kind {state.kind}, not {kind}")
        if state.prompts != prompts:
            raise self.mismatch("was started with other prompts")
        if lost := next((path for path in self.shards(state) if not path.is_file()), None):
            raise self.mismatch(f"is missing {lost.name}")
        return state

    def mismatch(self, problem: str) -> LaunchError:
        return LaunchError(f"the unfinished job in {self.path} {problem}; delete it or name another --output")

    def save(self, state: State) -> None:
        write_whole(self._state, lambda path: path.write_bytes(msgspec.json.encode(state)))

    def shard(self, number: int) -> Path:
        return self._work / f"replies-{number:06}.pt"

    def shards(self, state: State) -> Iterator[Path]:
        return map(self.shard, range(state.first_shard, state.shards))

    def finish(self) -> None:
        self._state.unlink()  # first, so that a kill cannot leave a state whose files are gone
        shutil.rmtree(self._work)


def write_tensors(path: Path, tensors: dict[str, Any]) -> None:
    try:
        write_whole(path, lambda partial: torch.save(tensors, partial))
    except RuntimeError:  # all that torch says of a failed write is where its stream stopped
        raise LaunchError(f"cannot write {path}; if the disk is full, make room and run the command again") from None


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """What `write_tensors` wrote, within `blaming`."""
    with blaming(path):
        yield read_torch_file(path)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Any sign that the file holds something other than it should becomes a LaunchError."""
    try:
        yield
    except (OSError, TorchFileError, LookupError, TypeError, ValueError, AttributeError, RuntimeError, OverflowError):
        raise LaunchError(f"{path} is missing or damaged; delete {path.parent} to start again") from None


def check_ids(ids: torch.Tensor, end: int) -> None:
    """Within `reading`."""
    if ids.ndim != 1 or ids.dtype != torch.int64 or not 0 <= ids.min() <= ids.max() < end:
        raise ValueError
