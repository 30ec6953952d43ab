"""What must hold in a fleet of checked models, whatever is done to it. Each check raises Violation."""

from collections import Counter
from itertools import chain
from math import inf

from baton.sim.cluster import Cluster
from baton.sim.hooks import StepReport
from baton.sim.models import CheckedModel, Violation
from baton.sim.network import Message
from baton.sim.rank import Rank
from baton.sim.router import SimulatedRouter
from disagg import wire
from disagg.routing.control import PauseMode
from disagg.transfer import messages
from engine.schedule.sequence import BlockTable, Sequence


def require(holds: object, promise: str) -> None:
    if not holds:
        raise Violation(promise)


def weights_number(version: str) -> int:
    return 0 if version == wire.Weights().version else int(version)


class Rules:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._contents: dict[bytes, list[int]] = {}  # of each page name, on any rank
        self._last_running: dict[str, tuple[str, list[tuple[BlockTable, int]]]] = {}
        self._credit: dict[tuple[str, str, int], int] = {}
        self._received: dict[tuple[str, str, int], float] = {}  # below which a reader has said that it reads no more
        self._unread: dict[str, list[tuple[str, messages.Pages]]] = {}  # each rank's offers, with their readers
        self.drained: set[str] = set()  # workers whose drain was acknowledged
        self.came_in_a_pause: dict[str, bool] = {}  # of each weight version
        self._stills: dict[SimulatedRouter, int] = {}  # the serial of a pause that was acknowledged
        self._states: dict[int, wire.State] = {}  # that any router has told a rank, by serial
        self._heard: Counter[str] = Counter()  # the serial that each rank last said it follows
        self._registered: dict[tuple[str, str], float] = {}  # when each rank last did, with each router
        self._acknowledged = 0  # the latest serial
        self._has_lost_state = False

    def on_admit(self, rank: str, seq: Sequence) -> None:
        scheduler = self._cluster.ranks[rank].engine.scheduler
        passed = [other for other in scheduler.waiting if other.priority < seq.priority and not other.params.adapter]
        for other in passed:
            older = [table for table in scheduler.running if table.seq.priority < other.priority]
            awaits = other.first_routed is not None and scheduler.cache.awaits_experts(other, older)
            require(awaits, f"{rank} admitted a request out of order")
        require(len(passed) <= len(scheduler.free_rows), f"{rank} gave away the row of a request that it passed")

    def on_last_vote(self, rank: str) -> None:
        worker = self._cluster.ranks[rank].info.worker
        states = {each.worker.reconciler.applied.serial for each in self._cluster.ranks_of(worker)}
        require(len(states) == 1, f"the ranks of {worker} vote in different states")

    def after_step(self, step: StepReport) -> None:
        rank = self._cluster.ranks[step.rank]
        require(len(set(step.requests)) == len(step.requests), f"{rank.name} ran a request twice in a step")
        self._check_accounts(rank)
        self._check_offers(rank)
        self._check_names(rank)
        self._check_retractions(rank)

    def on_message(self, sender: str, receiver: str, message: Message) -> None:
        if isinstance(message, wire.Heartbeat):
            self._check_history(message.state)
        elif isinstance(message, wire.Register):
            self._registered[sender, receiver] = self._cluster.clock.now
        elif isinstance(message, wire.Report) and (heard := message.applied.heard):
            require(heard.serial >= self._heard[sender], f"{sender} went back to an earlier state")
            self._heard[sender] = heard.serial
        elif isinstance(message, messages.Fetch | messages.Credit):
            transfer = sender, receiver, message.transfer
            self._credit[transfer] = max(message.credit, self._credit.get(transfer, 0))
            if isinstance(message, messages.Credit):
                self._received[transfer] = max(message.received, self._received.get(transfer, 0))
        elif isinstance(message, messages.Close):
            self._received[sender, receiver, message.transfer] = inf
        elif isinstance(message, messages.Pages) and message.count:
            credit = self._credit[receiver, sender, message.transfer]
            require(message.first + message.count <= credit, f"{sender} sent pages without credit")
            if message.offer:
                self._unread.setdefault(sender, []).append((receiver, message))

    def forget_state(self) -> None:
        self._has_lost_state = True
        self.drained.clear()

    def after_restart(self, left: wire.State, router: SimulatedRouter) -> None:
        """`left` is the state of the process before it."""
        if not self._has_lost_state:
            state = router.fleet.control.state
            is_same = all(
                getattr(state, each) == getattr(left, each) for each in ("weights", "paused", "released", "adapters")
            )
            is_kept = state.serial >= max(left.serial, self._acknowledged) if self._cluster.shared else is_same
            require(is_kept, "a restart forgot the fleet's state")
            require(self.drained <= router.fleet.membership.draining, "a restart forgot a drain")

    def after_long_silence(self, router: SimulatedRouter) -> None:
        """Of one router of several, dead for well over the timeout, while nothing was done to any worker."""
        backlog = self._cluster.network.backlogs.get(router.address, [])
        for rank in self._cluster.ranks.values():
            kept = [id for id in rank.engine.scheduler.seqs if "#" in id and id.endswith(f".{router.fleet.name}")]
            require(not kept, f"{rank.name} keeps the requests of a dead router")
            queued = [each for sender, each, *_ in backlog if sender == rank.name]
            starts = [index for index, each in enumerate(queued) if isinstance(each, wire.Register)]
            is_fresh = (starts[-1] if starts else len(queued)) <= 2  # which were on their way as it dialled again
            if starts and not is_fresh:  # on a slow link there may be more, but none had arrived by then
                link = rank.name, router.address
                is_fresh = self._cluster.network.queued_since[link] >= self._registered[link]
            require(is_fresh, f"the queue of {rank.name} for a dead router only grows")

    def after_call(self, caller: SimulatedRouter, began: float, overtakes: bool) -> list[SimulatedRouter]:
        """A control call has returned without an error. Gives the routers that must have followed it."""
        shared = self._cluster.shared
        if not (shared and caller.client):
            if not (overtakes and caller.fleet.control.calls):  # or the ranks are still following the overtaken call
                self._check_followed(caller, caller.fleet.control.state.serial)
            return [caller]
        if self._has_lost_state:  # routers may be without a lease, and calls may race
            return []
        serial = self._acknowledged = max(self._acknowledged, caller.client.committed)
        routers = [
            each for each in self._cluster.routers if each.is_up and shared.has_had_lease(each.fleet.name, began)
        ]
        for router in routers:
            self._check_followed(router, caller.client.committed)
        return [router for router in routers if router.fleet.control.state.serial == caller.client.committed == serial]

    def after_pause(self, mode: PauseMode, followers: list[SimulatedRouter]) -> None:
        for router in followers:
            self._stills[router] = router.fleet.control.state.serial
            is_placed = any(record.worker for record in router.fleet.records.values())
            require(mode == "in_place" or not is_placed, f"a pause left requests of {router.address} on a worker")

    def is_still(self, router: SimulatedRouter) -> bool:
        control = router.fleet.control
        if self._cluster.shared:
            return self._stills.get(router) == control.state.serial
        return control.state.paused and not control.calls

    def after_drain(self, worker: str, followers: list[SimulatedRouter]) -> None:
        if not (self._cluster.shared and self._has_lost_state):
            self.drained.add(worker)
        for router in followers:
            serving = [record.worker.info.worker for record in router.fleet.records.values() if record.worker]
            require(worker not in serving, f"a drain left requests of {router.address} on {worker}")

    def at_rest(self) -> None:
        """No rank has a request left."""
        for rank in self._cluster.ranks.values():
            self._check_accounts(rank)
            cache = rank.engine.scheduler.cache
            require(not any(pool.in_use for pool in cache.pools) and not cache.transfers, f"{rank.name} leaked pages")
            is_owned = any(session.requests for session in rank.worker.routers.sessions)
            require(not is_owned, f"{rank.name} counts a request that has ended")
        state = self._cluster.fleet.control.state
        require(self._has_lost_state or state.serial >= self._acknowledged, "the fleet undid a call")
        for router in self._cluster.routers:
            self._check_followed(router, state.serial)
            require(not router.fleet.adapters_in_use, f"{router.address} keeps an adapter that no request uses")

    def _check_history(self, state: wire.State) -> None:
        """Whichever routers race, each change builds on all before it."""
        if self._states.get(state.serial) == state:
            return
        self.came_in_a_pause.setdefault(state.weights.version, state.paused)
        for other in self._states.values() if self._cluster.shared and not self._has_lost_state else ():
            old, new = sorted((state, other), key=lambda each: each.serial)
            counts = (old.flushes, new.flushes), (old.retractions, new.retractions), (old.aborts, new.aborts)
            goes_back = old.weights.is_newer_than(new.weights) or any(before > after for before, after in counts)
            require(old.serial < new.serial and not goes_back, "one router's change undid another's")
        self._states[state.serial] = state

    def _check_followed(self, router: SimulatedRouter, serial: int) -> None:
        state = router.fleet.control.state
        require(state.serial >= serial, f"a control call returned before {router.address} had followed it")
        for member in router.fleet.membership.ready():
            if not self._cluster.shared or state.serial >= self._acknowledged:
                require(member.info.worker not in self.drained, f"{member.id} serves though it was drained")
            if rank := self._cluster.ranks.get(member.id):
                has, wanted = (
                    rank.worker.reconciler.applied.serial,
                    (state.paused or bool(state.released), weights_number(state.weights.version)),
                )
                is_there = (rank.engine.scheduler.paused, rank.engine.model.weights) == wanted
                freed = rank.engine.released
                is_there &= freed.issuperset(state.released) and bool(freed) == bool(state.released)
                is_in_touch = has >= serial and (is_there or has != state.serial or rank.worker.reconciler.offer)
                holds = is_in_touch if self._cluster.shared else is_there  # another router may have gone on since
                require(holds, f"a control call returned before {rank.name} had followed it")
                is_open = all(id in rank.engine.adapters for id in state.adapters.values())
                is_settled = has == state.serial == rank.worker.reconciler.wanted.serial
                require(is_open or not is_settled, f"{rank.name} is in a state whose adapters it lacks")

    def _check_accounts(self, rank: Rank) -> None:
        scheduler, pool = rank.engine.scheduler, rank.engine.scheduler.cache.pool
        held = Counter(chain.from_iterable([table.pages for table in scheduler.running]))
        offered = rank.offers.held() if rank.offers else []
        held.update(page for each in offered for page in each.kv)
        require(pool.holders == held, f"{rank.name} counts holders that its pages do not have")
        if rolling := scheduler.cache.rolling:
            own = Counter(page for table in scheduler.running for page in (*table.rolling.values(), table.slot))
            own.update(page for each in offered for page in each.rolling)
            del own[-1]
            require(rolling.pool.holders == own, f"{rank.name} counts holders that its rolling pages do not have")
            most = scheduler.limits.rolling_per_row
            for table in scheduler.running:
                is_flat = len(table.rolling) + scheduler.limits.recurrent <= most
                has_replied = table.decoding and len(table.seq.tokens) > table.planned
                require(is_flat or not has_replied, f"{rank.name} keeps rolling pages that lie behind a request")
                can_start = table.mapped or all(index in table.rolling for index in rolling.needed(table.sealed))
                require(can_start, f"{rank.name} has skipped to a place whose rolling pages it lacks")
        for each in scheduler.cache.pools:
            require(
                each.in_use + each.cached + each.blank == each.total, f"{rank.name} lost a page, or freed one twice"
            )
        rows = sorted(scheduler.free_rows + [table.row for table in scheduler.running])
        require(rows == list(range(scheduler.limits.rows)), f"{rank.name} lost a row, or freed one twice")
        for transfer in scheduler.cache.transfers.values():
            is_awaited = all(page in held and not pool.is_sealed(page) for page in transfer.pages)
            require(is_awaited, f"{rank.name} keeps a transfer for pages that nobody waits for")

    def _check_offers(self, rank: Rank) -> None:
        """By the messages, since a reader seldom comes just after its page was reused."""
        if not rank.offers:
            return
        readable = Counter[int]()
        for reader, pages in self._unread.get(rank.name, ()):
            is_read = pages.first + pages.count <= self._received.get((reader, rank.name, pages.transfer), 0)
            if pages.offer and not is_read and pages.offer.agent in self._cluster.network.agents.models:
                readable.update(pages.offer.addresses)
        held = Counter(page for each in rank.offers.held() for page in (*each.kv, *each.rolling))
        require(readable <= held, f"{rank.name} does not hold a page that is on offer")

    def _check_names(self, rank: Rank) -> None:
        model, contents, cache = rank.engine.model, self._contents, rank.engine.scheduler.cache
        assert isinstance(model, CheckedModel)
        for name, page in cache.pool.findable():
            if contents.get(name) != model.kv[page]:
                require(name not in contents, f"{rank.name} has a page that differs from another of its name")
                is_pure = all(slot >> 32 == model.weights for slot in model.kv[page])
                require(is_pure, f"{rank.name} named a page that holds drafts, or KV of other weights")
                contents[name] = model.kv[page][:]
        for name, page in cache.rolling.pool.findable() if cache.rolling else ():
            slots = model.rolling[page]
            is_pure = all(slot >> 32 == model.weights for slot in slots)
            is_right = slots == contents[name][-len(slots) :] if name in contents else is_pure
            require(is_right, f"{rank.name} has a rolling page that is not what its name says")

    def _check_retractions(self, rank: Rank) -> None:
        """A change of weights retracts by another rule."""
        scheduler = rank.engine.scheduler
        identity, tables = self._last_running.get(rank.name, ("", []))
        self._last_running[rank.name] = scheduler.identity, [(each, each.seq.vain_waits) for each in scheduler.running]
        has_retracted = False
        for table, vain_waits in tables if identity == scheduler.identity else ():
            require(not (has_retracted and table.live), f"{rank.name} retracted a request that was not its youngest")
            is_queued_again = not table.live and scheduler.seqs.get(table.seq.request.id) is table.seq
            has_retracted |= is_queued_again and table.seq.vain_waits == vain_waits
