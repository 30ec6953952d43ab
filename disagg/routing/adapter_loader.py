"""Turns PEFT folders into staged files that are named by their content, and gives those names in the fleet's state."""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from disagg.routing.desired import Adapters
from disagg.routing.router import Router
from disagg.weights.errors import StoreUnavailable, UpdateFailed
from disagg.weights.store import Staged, WeightStore
from engine.errors import LaunchError
from engine.lora.peft import convert
from engine.settings import LoraSettings
from engine.weights.files import adapter_folder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.03
_RETRY_SECONDS = 1.0
_STALL_SECONDS = 30.0


class NoSuchAdapter(UpdateFailed):
    pass


class AdapterLoader:
    """Its calls raise UpdateFailed, and then the fleet serves what it served before."""

    def __init__(self, router: Router, settings: LoraSettings, check_name: Callable[[str], object]) -> None:
        """`check_name` raises UpdateFailed for a name that no request could choose."""
        self._router, self._fleet, self._control = router, router.fleet, router.fleet.control
        self._settings, self._check_name = settings, check_name
        self._turn = asyncio.Lock()  # so the disk has one file at a time that the limit does not count
        self._given: dict[str, Staged] = {}  # by --lora-paths
        self._launch: asyncio.Task[None] | None = None

    async def load(self, name: str, path: str, replaces: bool) -> None:
        """The folder is not needed once this has returned."""
        self._check_name(name)
        async with self._turn:
            if not self._router.store.is_shared:  # or this router may not have heard of an unload yet
                self._check_room(self._control.state.adapters, name, replaces)
            staged = await asyncio.to_thread(_stage, self._router.weights.store, path)
            revise = partial(self._with, name, staged.id, replaces)
            await self._router.call(self._control.revise_adapters(revise, staged.id), staged)
        log.info("serving the adapter %r (%s)", name, staged.id)

    async def unload(self, name: str) -> None:
        def revise(adapters: Adapters) -> Adapters:
            if name not in adapters.served:
                raise NoSuchAdapter(f"no adapter is called {name!r}")
            return adapters.without([name])

        await self._router.call(self._control.revise_adapters(revise))
        log.info("no longer serving the adapter %r", name)

    # --lora-paths changes only what differs from the last launch's, so a restart undoes no call.

    async def read_given(self) -> None:
        """Before the router starts. Raises LaunchError."""
        for name, path in self._settings.paths.items():
            try:
                self._check_name(name)
                self._given[name] = await asyncio.to_thread(_stage, self._router.weights.store, path)
            except UpdateFailed as error:
                self.close()
                raise LaunchError(f"cannot load the adapter {name!r} of --lora-paths: {error}") from None

    async def launch(self) -> None:
        """As the router has started. It goes on in the background, as only workers can vet. Raises LaunchError."""
        store, given = self._router.store, {name: staged.id for name, staged in self._given.items()}
        before = Adapters(store.desired.adapters, store.desired.launched_adapters)
        changed = [name for name, id in given.items() if before.launched.get(name) != id]
        self._fleet.awaited_adapters.update(changed)
        others = [each for each in store.routers() if each.id != store.name]

        def forget(adapters: Adapters) -> Adapters:  # by the time of its turn, another router may have loaded them
            return adapters.forgetting(adapters.outdated(given, others))

        if outdated := before.outdated(given, others):
            try:
                await self._router.call(self._control.revise_adapters(forget))
            except UpdateFailed as error:
                raise LaunchError(f"cannot unload the last launch's adapters: {error}") from None
            if gone := [name for name in outdated if name not in given and name not in self._control.state.adapters]:
                log.warning("no longer serving the adapters %s, which have left --lora-paths", gone)
        self._launch = asyncio.create_task(self._load_given(changed))

    def check_launch(self) -> bool:
        """Whether those of --lora-paths are served. Raises LaunchError."""
        if self._launch and self._launch.done():
            self._launch.result()
        return not self._fleet.awaited_adapters

    def close(self) -> None:
        if self._launch:
            self._launch.cancel()
        while self._given:
            self._given.popitem()[1].release()

    async def _load_given(self, names: list[str]) -> None:
        for name in names:
            id = self._given[name].id
            while name in self._fleet.awaited_adapters:
                while not self._fleet.has_workers:
                    await asyncio.sleep(_POLL_SECONDS)
                try:
                    await self._router.call(self._control.revise_adapters(partial(self._with_given, name, id), id))
                    self._fleet.awaited_adapters.remove(name)
                except StoreUnavailable:
                    await asyncio.sleep(_RETRY_SECONDS)
                except UpdateFailed as error:
                    raise LaunchError(f"cannot load the adapter {name!r} of --lora-paths: {error}") from None
        self._launch = None
        self.close()

    def _with_given(self, name: str, id: str, adapters: Adapters) -> Adapters:
        if adapters.launched.get(name) == id:  # another router was first
            return adapters
        return Adapters(self._with(name, id, True, adapters).served, adapters.launched | {name: id})

    def _with(self, name: str, id: str, replaces: bool, adapters: Adapters) -> Adapters:
        self._check_room(adapters.served, name, replaces)
        return Adapters(adapters.served | {name: id}, adapters.launched)

    def _check_room(self, served: dict[str, str], name: str, replaces: bool) -> None:
        most = self._settings.max_loaded_loras
        if name in served and not replaces:
            raise UpdateFailed(f"the adapter {name!r} has already been loaded; unload it, or set load_inplace to true")
        if name not in served and len(served) >= most:
            raise UpdateFailed(f"{len(served)} adapters are loaded, and --max-loaded-loras is {most}; unload one")
        if len(retired := self._fleet.adapters_in_use.keys() - served.values()) > most:
            raise UpdateFailed(
                f"open requests still use {len(retired)} unloaded adapters; wait for them, or abort them"
            )


def _stage(store: WeightStore, path: str) -> Staged:
    """It blocks."""
    try:
        folder = adapter_folder(path)
        with ExitStack() as cleanup:
            draft = store.create()
            cleanup.callback(draft.release)
            return _under_its_id(store, convert(folder, draft.path), draft.path)
    except LaunchError as error:
        raise UpdateFailed(str(error)) from None
    except OSError as error:
        raise UpdateFailed(f"cannot stage the adapter in {store.folder}: {error}") from None


def _under_its_id(store: WeightStore, id: str, path: Path) -> Staged:
    deadline = time.monotonic() + _STALL_SECONDS
    while not (staged := store.open(id)):
        if part := store.begin_download(id):
            try:
                if not store.has(id):  # or another process has just finished it
                    shutil.copyfile(path, part.path)
                    os.fsync(part.descriptor)
                    part.publish()
                    return part
            except OSError:
                part.release()
                raise
            part.release()
        if time.monotonic() > deadline:
            raise OSError("another process is fetching it, and does not finish")
        time.sleep(_POLL_SECONDS)
    return staged
