"""The desired state in etcd, which several routers share.

Under the fleet's prefix, `control/state` holds it. `control/routers/ID` is each router's own entry, and `control/lock`
names the router that may change the state. Both of those end with that router's lease.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from disagg import wire
from disagg.etcd import Address, Entry, Etcd, EtcdError, Json, Outcome
from disagg.routing import saved
from disagg.routing.copies import Copies
from disagg.routing.desired import Desired, RouterStatus, Standing, Steps
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable, UpdateFailed
from disagg.weights.store import WeightStore
from engine.errors import LaunchError
from engine.identity import digest_of
from engine.settings import StateSettings

log = logging.getLogger(__name__)

_ALL, _STATE, _LOCK, _ROUTERS = "control/", "control/state", "control/lock", "control/routers/"
_READ_SECONDS = 1.0  # a watch is only a hint: its member may freeze, or lose its history
_LAUNCH_SECONDS = 10.0  # etcd may have been started at the same moment
_FAREWELL_SECONDS = 2.0
_TRIM_SECONDS, _TRIM_ABOVE_BYTES, _KEPT_REVISIONS = 600.0, 256 << 20, 100_000


class _Presence(Struct):
    version: int
    status: RouterStatus
    standing: Standing


class EtcdStore:
    """One task makes etcd agree with what this router wants there, its entry and the lock, and reads the rest."""

    is_shared = True
    is_fresh = False  # the state itself says so, to every router

    def __init__(self, address: Address, settings: StateSettings, stamp: Callable[[], int]) -> None:
        """Raises LaunchError. It changes nothing that is saved until `join`."""
        self.name, self.weights_dir = secrets.token_hex(4), settings.weights_dir
        self.weights = WeightStore(self.weights_dir)
        self._etcd, self._stamp, self._starts_afresh = Etcd(address), stamp, settings.fresh
        self._copies = Copies(self.weights, digest_of(sorted(address.members), address.prefix)[:16])
        self.desired, self._unreadable = Desired(), ""
        self._entries: dict[str, Entry] = {}
        self._others: dict[str, _Presence] = {}
        self._revision = self._lease = self._failures = 0
        self._trouble = ""  # why the last request failed
        self._token, self._is_taking = b"", False  # the value of the lock that it holds or wants
        self._standing = self._claimed = Standing()  # the first waits for this host's copy of a staged file
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn, self._has_work = asyncio.Lock(), asyncio.Event()
        asyncio.run(self._read_at_launch())

    @property
    def is_reachable(self) -> bool:
        return not self._trouble

    @property
    def lost_weights(self) -> str:
        """What to tell the user if this host lacks the weights that are to be served."""
        if not (lacking := self.desired.lost_file(self.weights.has)):
            return ""
        lost = f"the {lacking[1]} that {self._etcd.address} names"
        return f"{lost} are not in {self.weights.folder}; {wire.HOW_TO_START_AFRESH}"

    def routers(self) -> list[RouterStatus]:
        """As last read."""
        return sorted([self._describe(), *(each.status for each in self._others.values())], key=lambda each: each.url)

    # A router's life

    def forget_workers(self) -> None:
        """No worker can bring this router the weights. Raises LaunchError."""
        if self.lost_weights:
            raise LaunchError(self.lost_weights)

    async def join(self, describe: Callable[[], RouterStatus], on_news: Callable[[], object]) -> None:
        """Raises LaunchError."""
        self._describe, self._on_news, self._status = describe, on_news, describe()
        try:
            if self._starts_afresh:
                await self._start_afresh()
            await self._reconcile()
        except (EtcdError, LaunchError) as error:
            await self._etcd.close()
            raise LaunchError(f"cannot use --state-store: {error}") from None
        self._starts_afresh = False
        if not self._others and _holds_anything(self.desired):
            log.warning("going on from %s, with %s; --fresh would discard that", self._etcd.address, self.desired)
        on_news()
        for work in (self._keep_in_touch(), self._keep_lease(), self._keep_copies(), self._keep_history_short()):
            self._start(work)

    async def leave(self) -> None:
        """The other routers then need not wait for its lease to end."""
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._mark_copies(renew=True)  # a cleaner of temporary folders may have taken an old mark
        async with self._etcd:
            with suppress(EtcdError, TimeoutError):
                if self._lease:
                    await asyncio.wait_for(self._etcd.revoke(self._lease), _FAREWELL_SECONDS)

    def close(self) -> None:
        """It holds nothing outside the event loop."""

    # What `Control` uses

    def lock(self) -> Steps:
        self._token, self._is_taking, failures = f"{self.name} {secrets.token_hex(8)}".encode(), True, self._failures
        self._has_work.set()
        while self._value(_LOCK) != self._token and self._failures == failures:
            yield
        self._is_taking = False
        if self._unreadable or self._value(_LOCK) != self._token:
            self.unlock()
            raise StoreUnavailable(f"{self._trouble or self._unreadable}; nothing was changed")

    def unlock(self) -> None:
        self._token = b""
        self._has_work.set()

    def commit(self, desired: Desired) -> Steps:
        task = self._start(self._commit(desired, self._token, self._revision_of(_STATE)))
        task.add_done_callback(lambda task: task.cancelled() or self._on_news())
        while not task.done():
            yield
        task.result()

    def publish(self, standing: Standing) -> None:
        is_new, self._claimed = standing.prepared != self._claimed.prepared, standing
        if not (standing.prepared and standing.prepared.digest):
            self._standing = standing
        elif is_new:
            self._standing = Standing(standing.serial)
            self._start(self._vouch_for(standing.prepared))
        else:
            self._standing = replace(self._standing, serial=standing.serial)
        self._has_work.set()

    def peers(self) -> dict[str, Standing]:
        if self._trouble:
            raise StoreUnavailable(self._trouble)
        return {name: each.standing for name, each in self._others.items()}

    # Requests

    async def _read_at_launch(self) -> None:
        loop, client = asyncio.get_running_loop(), self._etcd
        deadline = loop.time() + _LAUNCH_SECONDS
        async with client:
            for attempt in count():
                try:
                    self._take(await client.transact([], [client.reading(_ALL)]))
                    break
                except EtcdError as error:
                    if loop.time() > deadline or error.is_refusal:
                        raise LaunchError(f"cannot read the fleet's state from --state-store: {error}") from None
                    if not attempt:
                        log.warning("%s; trying for %g s", error, _LAUNCH_SECONDS)
                await asyncio.sleep(0.2)
        if self._starts_afresh:
            self.desired = Desired()
        elif self._unreadable:
            raise LaunchError(f"{self._unreadable}; {wire.HOW_TO_START_AFRESH}")

    async def _start_afresh(self) -> None:
        """Never under routers that are serving. They may all have been given the flag, though."""
        loop, etcd = asyncio.get_running_loop(), self._etcd
        deadline = loop.time() + etcd.address.lease_seconds + 2  # those that were killed have gone by then
        while True:
            self._entries = {}
            await self._transact([], [])
            if not self._others:
                # The launch weights, as of now, and so newer than any that a worker or a frozen router still has.
                now = max(self._stamp(), self.desired.serial + 1, self.desired.weights.staged_at + 1)
                value = saved.encode(Desired(wire.Weights(staged_at=now), serial=now))
                is_idle = [etcd.has_revision(_STATE, self._revision_of(_STATE)), etcd.has_revision(_LOCK, 0)]
                if (await self._transact(is_idle, [etcd.putting(_STATE, value)])).succeeded:
                    return
            elif not (self._unreadable or _holds_anything(self.desired)):
                return
            if loop.time() > deadline:
                others = ", ".join(each.status.url for each in self._others.values())
                raise LaunchError(
                    f"--fresh would discard the state that other routers are serving ({self.desired}, at {others});"
                    " stop them first, or launch without --fresh"
                )
            await asyncio.sleep(0.2)

    async def _commit(self, desired: Desired, token: bytes, revision: int) -> None:
        etcd, value = self._etcd, saved.encode(desired)
        for other in self._others.values():
            if other.version < desired.format_version and self.desired.format_version < desired.format_version:
                raise UpdateFailed(
                    f"the router at {other.status.url} is of a release that lacks this; upgrade it first"
                )
        file = self.desired.state.staged_file
        if file and file in (desired.weights.file, *desired.adapters.values()):
            try:
                await self._copies.secure(file)
            except OSError as error:
                raise UpdateFailed(f"cannot keep the weights: {error}") from None
        try:
            is_ours = [etcd.has_value(_LOCK, token), etcd.has_revision(_STATE, revision)]
            outcome = await self._transact(is_ours, [etcd.putting(_STATE, value)])
        except EtcdError as error:
            if error.may_have_applied:
                raise OutcomeUnknown(f"{error}, so the change may or may not have been saved") from error
            raise StoreUnavailable(f"{error}; nothing was changed") from None
        if not outcome.succeeded and self._value(_STATE) != value:
            if outcome.was_repeated and self._revision_of(_STATE) != revision:
                raise OutcomeUnknown("another router has changed the state, perhaps after this change was saved")
            raise StoreUnavailable("this router lost its lease, and with it the lock; nothing was changed")

    async def _keep_in_touch(self) -> None:
        while True:
            self._has_work.clear()
            trouble = ""
            try:
                await self._reconcile()
            except EtcdError as error:
                trouble, self._failures = str(error), self._failures + 1
            if bool(trouble) != bool(self._trouble):
                log.warning("%s", f"{trouble}; serving goes on" if trouble else f"{self._etcd.address} answers again")
            self._trouble = trouble
            asyncio.get_running_loop().call_soon(self._on_news)
            await self._await_work()

    async def _await_work(self) -> None:
        change = self._etcd.await_change(_ALL, self._revision, _READ_SECONDS)
        waits = [asyncio.create_task(each) for each in (change, self._has_work.wait())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(0.05 if self._trouble else 0)
        finally:
            for each in waits:
                each.cancel()

    async def _reconcile(self) -> None:
        """It reads at least once, and writes until there is nothing left to write."""
        while True:
            self._lease = self._lease or await self._etcd.grant(self._etcd.address.lease_seconds)
            try:
                await self._transact(*self._writes())
            except EtcdError as error:
                if "lease not found" not in str(error):
                    raise
                self._lease = 0
            if self._lease and not any(self._writes()):
                return

    def _writes(self) -> tuple[list[Json], list[Json], list[Json]]:
        """A request that seemed to fail may yet take the lock, so any lock of ours that is not wanted is deleted.

        So is one that names no router, since no lease would ever end it.
        """
        etcd, key, holder = self._etcd, _ROUTERS + self.name, self._value(_LOCK)
        entry = msgspec.json.encode(_Presence(saved.FORMAT_VERSION, self._status, self._standing))
        own = [] if self._value(key) == entry else [etcd.putting(key, entry, self._lease)]
        if holder is None and self._is_taking:
            return [etcd.has_revision(_LOCK, 0)], [etcd.putting(_LOCK, self._token, self._lease), *own], own
        if holder is not None and holder != self._token:
            owner = holder.partition(b" ")[0].decode(errors="replace")
            if owner == self.name or (self._is_taking and _ROUTERS + owner not in self._entries):
                return [etcd.has_revision(_LOCK, self._revision_of(_LOCK))], [etcd.deleting(_LOCK), *own], own
        return [], own, []

    async def _transact(self, conditions: list[Json], then: list[Json], otherwise: Sequence[Json] = ()) -> Outcome:
        """Each reads everything, and they take turns, so the view only goes back if etcd has."""
        async with self._turn:
            read = self._etcd.reading(_ALL)
            self._take(outcome := await self._etcd.transact(conditions, [*then, read], [*otherwise, read]))
            return outcome

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(self._etcd.address.lease_seconds / 5)
            self._status = self._describe()  # only now, since each write wakes every router
            with suppress(EtcdError):
                if (lease := self._lease) and not await self._etcd.keep_alive(lease) and lease == self._lease:
                    self._lease = 0
            self._has_work.set()

    async def _keep_history_short(self) -> None:
        """By default etcd keeps every value that a key has had, until its quota stops all writes."""
        while True:
            await self._etcd.trim_history(_TRIM_ABOVE_BYTES, _KEPT_REVISIONS)
            await asyncio.sleep(_TRIM_SECONDS)

    # This host's copy of the weights

    async def _vouch_for(self, prepared: wire.Prepared) -> None:
        verdict = prepared
        try:
            if file := prepared.file:
                await self._copies.secure(file)
        except OSError as error:
            verdict = wire.Prepared(prepared.ticket, error=f"cannot keep the weights at {self._status.url}: {error}")
        if self._claimed.prepared == prepared:
            self._standing = replace(self._standing, prepared=verdict)
            self._has_work.set()

    async def _keep_copies(self) -> None:
        while True:
            await self._mark_copies()
            await asyncio.sleep(_READ_SECONDS / 4)

    async def _mark_copies(self, renew: bool = False) -> None:
        prepared = self._claimed.prepared
        files = self.desired.state.files.union([prepared.file] if prepared and prepared.file else ())
        with suppress(OSError):
            if self.desired.serial and not self._unreadable:  # a blank store may yet be restored
                await self._copies.keep_only(files, renew)

    # The view

    def _take(self, outcome: Outcome) -> None:
        is_same = outcome.entries.get(_STATE) == self._entries.get(_STATE)
        self._entries, self._revision, self._others = outcome.entries, outcome.revision, {}
        for key, entry in outcome.entries.items():
            if key.startswith(_ROUTERS) and key != _ROUTERS + self.name:
                with suppress(msgspec.MsgspecError, ValueError, RecursionError):
                    self._others[key.removeprefix(_ROUTERS)] = msgspec.json.decode(entry.value, type=_Presence)
        if not is_same:
            try:
                value, self._unreadable = self._value(_STATE), ""
                self.desired = Desired() if value is None else saved.decode(value, saved.Saved).desired
            except ValueError as error:
                self._unreadable = f"cannot read the fleet's state in {self._etcd.address}: {error}"
                if self._tasks:  # a launch fails with it
                    log.error("%s; serving goes on, but control calls are refused", self._unreadable)

    def _value(self, key: str) -> bytes | None:
        return entry.value if (entry := self._entries.get(key)) else None

    def _revision_of(self, key: str) -> int:
        return entry.revision if (entry := self._entries.get(key)) else 0

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _holds_anything(desired: Desired) -> bool:
    weights = replace(desired.weights, staged_at=0)
    return replace(desired.lasting, weights=weights) != Desired()
