"""Stands in for etcd: the desired state, a lock and each router's standing, of which the last two end with a lease."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

from baton.sim.clock import Action, Clock
from disagg.routing.desired import Desired, Standing, Steps
from disagg.weights.errors import OutcomeUnknown, StoreUnavailable

_LATENCY = 0.002
_TROUBLE = "the state store does not answer"


class _Commit(NamedTuple):
    """It applies if the lock has this token, and the state is still the one that was read."""

    token: int
    read: Desired
    desired: Desired


class _Transaction(NamedTuple):
    standing: Standing
    takes: int  # the lock, under this token, if it is free
    frees: int  # the lock, if it has this token
    commit: _Commit | None


class _View(NamedTuple):
    desired: Desired
    lock: tuple[str, int] | None
    standings: dict[str, Standing]
    has_committed: bool = False


@dataclass
class _Lease:
    began: float
    renewed: float
    standing: Standing


class SharedStore:
    def __init__(self, clock: Clock, lease_seconds: float) -> None:
        self.clock, self.lease_seconds = clock, lease_seconds
        self.desired, self.latency, self.outages = Desired(), _LATENCY, 0
        self.watchers: dict[str, Action] = {}  # by the router's address
        self._lock: tuple[str, int] | None = None
        self._leases: dict[str, _Lease] = {}

    def has_had_lease(self, name: str, since: float) -> bool:
        return name in self._leases and self._leases[name].began < since

    def recover(self) -> None:
        """From one outage. A new leader gives every lease its full time again."""
        self.outages -= 1
        for lease in self._leases.values():
            lease.renewed = self.clock.now

    def wipe(self) -> None:
        self.desired, self._lock, self._leases = Desired(), None, {}

    def transact(self, name: str, transaction: _Transaction) -> _View:
        now, before = self.clock.now, self._view()
        self._leases = {each: it for each, it in self._leases.items() if now - it.renewed <= self.lease_seconds}
        if self._lock and (self._lock[0] not in self._leases or self._lock == (name, transaction.frees)):
            self._lock = None
        lease = self._leases.setdefault(name, _Lease(now, now, transaction.standing))
        lease.renewed, lease.standing = now, transaction.standing
        if transaction.takes and not self._lock:
            self._lock = name, transaction.takes
        has_committed = False
        if (commit := transaction.commit) and self._lock == (name, commit.token) and self.desired is commit.read:
            self.desired, has_committed = commit.desired, True
        if (view := self._view()) != before:
            for watcher in self.watchers.values():
                self.clock.after(self.latency, watcher)
        return view._replace(has_committed=has_committed)

    def _view(self) -> _View:
        return _View(self.desired, self._lock, {name: lease.standing for name, lease in self._leases.items()})


class StoreClient:
    """One router's, as `EtcdStore` is: one transaction at a time, each of which reads everything."""

    is_shared, is_fresh = True, False

    def __init__(self, store: SharedStore, address: str, name: str, run: Callable[[Action], object], wake: Action):
        """`run` does something on the router's thread."""
        self.name, self.cuts = name, 0  # partitions between it and the store
        self.committed = 0  # the serial of its last commit
        self._store, self._run, self._wake = store, run, wake
        self._standing, self._tokens = Standing(), count(1)
        self._token, self._is_taking = 0, False
        self._commit: _Commit | None = None  # that is yet to be sent
        self._has_committed: bool | None = None
        self._asked: _Transaction | None = None  # and not yet answered
        self._has_work, self._is_in_trouble, self._failures = False, False, 0
        self._view = store.transact(name, _Transaction(self._standing, 0, 0, None))
        self.desired = self._view.desired
        store.watchers[address] = partial(run, self._ask)
        store.clock.after(0.0, partial(run, self._keep_lease))

    def lock(self) -> Steps:
        self._token, self._is_taking, failures = next(self._tokens), True, self._failures
        self._ask()
        while self._view.lock != (self.name, self._token) and self._failures == failures:
            yield
        self._is_taking = False
        if self._view.lock != (self.name, self._token):
            self.unlock()
            raise StoreUnavailable(_TROUBLE)

    def unlock(self) -> None:
        self._token = 0
        self._ask()

    def commit(self, desired: Desired) -> Steps:
        self._commit, self._has_committed = _Commit(self._token, self.desired, desired), None
        self._ask()
        while self._commit or (self._asked and self._asked.commit):
            yield
        if self._has_committed is None:
            raise OutcomeUnknown(_TROUBLE)
        if not self._has_committed:
            raise StoreUnavailable("this router lost its lease")
        self.committed = desired.serial

    def publish(self, standing: Standing) -> None:
        self._standing = standing
        self._ask()

    def peers(self) -> dict[str, Standing]:
        if self._is_in_trouble:
            raise StoreUnavailable(_TROUBLE)
        return {name: standing for name, standing in self._view.standings.items() if name != self.name}

    def _keep_lease(self) -> None:
        self._store.clock.after(self._store.lease_seconds / 5, partial(self._run, self._keep_lease))
        self._ask()

    def _ask(self) -> None:
        self._has_work = bool(self._asked)
        if not self._asked:
            asked = self._asked = _Transaction(
                self._standing, self._token * self._is_taking, self._stray(), self._commit
            )
            self._commit, clock = None, self._store.clock
            clock.after(self._store.latency, partial(self._arrive, asked))
            clock.after(self._store.lease_seconds / 4, partial(self._answer, asked, None))

    def _stray(self) -> int:
        """The token of a lock of ours that is not wanted, which a transaction that seemed to fail may have taken."""
        holder, token = self._view.lock or ("", 0)
        return token if holder == self.name and token != self._token else 0

    def _arrive(self, asked: _Transaction) -> None:
        if not (self.cuts or self._store.outages):
            view = self._store.transact(self.name, asked)
            self._store.clock.after(self._store.latency, partial(self._answer, asked, view))

    def _answer(self, asked: _Transaction, view: _View | None) -> None:
        """Without a view, the time is up."""
        if self._asked is asked and not (view and self.cuts):
            self._run(partial(self._take, asked, view))

    def _take(self, asked: _Transaction, view: _View | None) -> None:
        if self._asked is not asked:
            return
        self._asked, self._is_in_trouble = None, not view
        if view:
            self._view, self.desired = view, view.desired
            self._has_committed = view.has_committed if asked.commit else self._has_committed
        else:
            self._failures += 1
        if self._has_work or self._stray():
            self._ask()
        self._wake()
