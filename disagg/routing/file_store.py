"""The desired state in a folder that one router holds. Updated weights stay in the weights folder, marked as kept."""

import errno
import fcntl
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from disagg.routing.desired import Desired, RouterStatus, Unshared
from disagg.weights.store import WeightStore
from disagg.wire import HOW_TO_START_AFRESH
from engine.errors import LaunchError
from engine.identity import digest_of
from engine.machine.files import sync_folder, try_lock, write_whole
from engine.settings import StateSettings

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  #: Saved state (`version` in `state.json`), which stays 1 while that can hold it
STATE_FILE, LOCK_FILE = "state.json", "state.lock"


class _Header(Struct):
    version: int


class _Contents(_Header):
    model_path: str  # for whoever finds the file
    weights_dir: str
    desired: Desired


class InUse(LaunchError):
    pass


class FileStore(Unshared):
    is_reachable = True

    def __init__(self, folder: Path, settings: StateSettings, model_path: str) -> None:
        """Raises LaunchError. It changes nothing that is saved until `begin`."""
        self.name = secrets.token_hex(4)
        self.folder, self.is_fresh, self._model_path = folder, settings.fresh, model_path
        self.weights_dir = settings.weights_dir or (str(folder / "weights") if settings.state_store else None)
        self.weights = WeightStore(self.weights_dir)
        self._owner, self._earlier_weights = digest_of(os.path.realpath(folder))[:16], self.weights
        self._is_named = bool(settings.state_store)
        self._lock: int | OSError = self._take_lock()
        if isinstance(self._lock, OSError) and self._is_named:
            raise LaunchError(f"cannot use --state-store {settings.state_store}: {self._lock.strerror}")
        self.desired = Desired()
        try:
            saved = self._read()
        except LaunchError:
            if not self.is_fresh:
                self.close()
                raise
            saved = None
        if saved:
            self._earlier_weights = WeightStore(saved.weights_dir)
            self.desired = self.desired if self.is_fresh else saved.desired

    @property
    def lost_weights(self) -> str:
        """What to tell the user if this host lacks the weights that are to be served."""
        weights, earlier = self.desired.weights, self._earlier_weights
        if weights.file and not self.weights.has(weights.file):
            file, what = weights.file, f"updated weights {weights.version!r}"
        elif name := self.desired.lost_adapter(self.weights.has):
            file, what = self.desired.adapters[name], f"weights of the adapter {name!r}"
        else:
            return ""
        lost = f"the {what} that {self.folder} names are not in {self.weights.folder}"
        hint = f". To serve them, pass --weights-dir {earlier.folder}" if earlier.has(file) else ""
        return f"{lost}{hint}; {HOW_TO_START_AFRESH}"

    def forget_workers(self) -> None:
        """None is left of those that the state was saved for. Raises LaunchError if they alone had its weights."""
        if self.lost_weights:
            raise LaunchError(self.lost_weights)
        if self.desired.drained or self.desired.roles:
            with suppress(OSError):
                self.save(replace(self.desired, drained=(), roles={}))

    def routers(self) -> list[RouterStatus]:
        return [self._describe()]

    async def join(self, describe: Callable[[], RouterStatus], on_news: Callable[[], object]) -> None:
        self._describe = describe
        self.begin()

    async def leave(self) -> None:
        self.renew_mark()

    def begin(self) -> None:
        """The launch has got far enough to discard what --fresh asks to. Raises LaunchError."""
        if self.is_fresh and os.path.exists(self.folder / STATE_FILE):
            try:
                self.save(self.desired)
            except OSError as error:
                raise LaunchError(str(error)) from None
        if isinstance(self._lock, int):
            self.renew_mark()
            self._let_go_of_other_weights()  # a crash may have left some
        if self.desired != Desired():
            log.warning("going on from %s, with %s; --fresh would discard that", self.folder, self.desired)

    def renew_mark(self) -> None:
        """Cleaners of temporary folders spare a locked file, but not the old mark that keeps it once it is unlocked."""
        for weights in (self._earlier_weights, self.weights):
            for file in filter(weights.has, self.desired.state.files):
                with suppress(OSError):
                    weights.keep(file, self._owner)

    def save(self, desired: Desired) -> None:
        try:
            if isinstance(self._lock, OSError):
                raise self._lock
            if file := desired.weights.file:
                self.weights.keep(file, self._owner)
            for file in set(desired.adapters.values()).difference(self.desired.adapters.values()):
                self.weights.keep(file, self._owner)
            self._write(desired)
            self.desired = desired
        except OSError as error:
            why = f"{error.strerror or error}; free some room, or launch with a --state-store that can be written"
            raise OSError(f"cannot save the fleet's state in {self.folder}: {why}") from None
        finally:
            if isinstance(self._lock, int):
                self._let_go_of_other_weights()

    def close(self) -> None:
        """Harmless to repeat. A default store with nothing in it leaves no folder."""
        lock, self._lock = self._lock, OSError(errno.EBADF, "the router has stopped")
        if isinstance(lock, int):
            with suppress(OSError):
                (self.folder / LOCK_FILE).unlink()
                if not self._is_named:
                    self.folder.rmdir()
            os.close(lock)

    def _take_lock(self) -> int | OSError:
        """A server that cannot write its state can still serve, and refuses only the calls that would change it."""
        try:
            if not self.folder.is_absolute():
                raise OSError(errno.ENOENT, "this user has no home folder")
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
            if try_lock(descriptor, self.folder / LOCK_FILE, fcntl.LOCK_EX):
                return descriptor
        except OSError as error:
            return error
        os.close(descriptor)
        raise InUse(f"another router keeps its state in {self.folder}; stop it, or give this one its own --state-store")

    def _read(self) -> _Contents | None:
        if not os.path.exists(path := self.folder / STATE_FILE):
            return None
        try:
            text = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
            if (version := msgspec.json.decode(text, type=_Header).version) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(f"it has version {version}, and this release reads up to {FORMAT_VERSION}")
            return msgspec.json.decode(text, type=_Contents)
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            raise LaunchError(f"cannot read {path}: {error}; {HOW_TO_START_AFRESH}") from None

    def _write(self, desired: Desired) -> None:
        if desired == Desired():
            (self.folder / STATE_FILE).unlink(missing_ok=True)
            sync_folder(self.folder)
        else:
            contents = _Contents(desired.format_version, self._model_path, str(self.weights.folder), desired)
            text = msgspec.json.format(msgspec.json.encode(contents)) + b"\n"
            write_whole(self.folder / STATE_FILE, lambda path: path.write_bytes(text))

    def _let_go_of_other_weights(self) -> None:
        for weights in {each.folder: each for each in (self._earlier_weights, self.weights)}.values():
            with suppress(OSError):
                weights.keep_only(self.desired.state.files, self._owner)
