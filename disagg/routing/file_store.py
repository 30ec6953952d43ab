"""The desired state in a folder that one router holds. Updated weights stay in the weights folder, marked as kept."""

import codecs
import errno
import fcntl
import logging
import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from disagg.routing import saved
from disagg.routing.desired import Desired, RouterStatus, Unshared
from disagg.weights.store import WeightStore
from disagg.wire import HOW_TO_START_AFRESH
from engine.errors import LaunchError
from engine.identity import digest_of
from engine.machine.files import sync_folder, try_lock, write_whole
from engine.settings import StateSettings

log = logging.getLogger(__name__)

STATE_FILE, LOCK_FILE = "state.json", "state.lock"


class _Contents(saved.Saved, frozen=True, kw_only=True):
    model_path: str  # for whoever finds the file
    weights_dir: Annotated[str, Meta(pattern=r"^/[^\x00]*$")]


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
            found = self._read()
        except LaunchError:
            if not self.is_fresh:
                self.close()
                raise
            found = None
        if found:
            self._earlier_weights = WeightStore(found.weights_dir)
            self.desired = self.desired if self.is_fresh else found.desired

    @property
    def lost_weights(self) -> str:
        """What to tell the user if this host lacks the weights that are to be served."""
        if not (lacking := self.desired.lost_file(self.weights.has)):
            return ""
        (file, what), earlier = lacking, self._earlier_weights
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
        if self.is_fresh and os.path.lexists(self.folder / STATE_FILE):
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
                with suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                return descriptor
            holder = os.read(descriptor, 200).decode(errors="replace") or "it"
        except OSError as error:
            return error
        os.close(descriptor)
        raise InUse(  # its lock is never broken: one that was only frozen would go on saving over this one's state
            f"another router keeps its state in {self.folder}; stop {holder}, with SIGKILL if it is frozen,"
            " or give this one its own --state-store"
        )

    def _read(self) -> _Contents | None:
        if not os.path.lexists(path := self.folder / STATE_FILE):
            return None
        try:
            return saved.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), _Contents)
        except (OSError, ValueError) as error:
            raise LaunchError(f"cannot read {path}: {error}; {HOW_TO_START_AFRESH}") from None

    def _write(self, desired: Desired) -> None:
        if desired == Desired():
            (self.folder / STATE_FILE).unlink(missing_ok=True)
            sync_folder(self.folder)
        else:
            contents = saved.encode(desired, model_path=self._model_path, weights_dir=str(self.weights.folder))
            text = msgspec.json.format(contents) + b"\n"
            write_whole(self.folder / STATE_FILE, lambda path: path.write_bytes(text))

    def _let_go_of_other_weights(self) -> None:
        for weights in {each.folder: each for each in (self._earlier_weights, self.weights)}.values():
            with suppress(OSError):
                weights.keep_only(self.desired.state.files, self._owner)
