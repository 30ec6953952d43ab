"""One update from a trainer, as it gathers over many buckets, and the rule for whether it may be committed.

An update that has every tensor is whole, whatever became of its trainer. One that leaves tensors out looks just like
one that was cut short, so it counts only if nothing in it failed and its trainer still answers.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace

from disagg.weights.errors import UpdateFailed
from disagg.weights.group import Group
from disagg.weights.orders import Incoming, Receive
from disagg.weights.schema import Schema, Selector
from disagg.weights.steps import Step
from disagg.weights.store import Staged, WeightStore
from disagg.weights.tensors import Writer
from disagg.weights.upload import Upload
from engine.weights.header import DTYPES, ID_DTYPES


@dataclass(frozen=True)
class Bucket:
    group: str
    tensors: list[Incoming]
    flattened: bool = False
    version: str | None = None
    abort_requests: bool = False
    refusal: str = ""  # it asks for something that we lack, but must still be received
    selector: Selector | None = None  # if it says
    upload: Upload | None = None  # has its bytes, unless its group does

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in self.tensors]


@dataclass(frozen=True)
class Draft:
    staged: Staged
    writer: Writer

    @classmethod
    def create(cls, store: WeightStore, schema: Schema) -> "Draft":
        staged = store.create()
        return cls(staged, Writer(staged.path, schema.header_names))

    def discard(self) -> None:
        asyncio.get_running_loop().run_in_executor(None, self.staged.release)  # deleting gigabytes takes seconds


class Update:
    def __init__(self, store: WeightStore, schema: Schema, previous: Step | None) -> None:
        self.schema, self.step = schema, Step(schema.required, previous, schema.drafters)
        self.version: str | None = None
        self.failure = ""
        self.is_superseded = False  # by weights from disk or by its own refusal, with no bucket since
        self.has_uploads = False
        self._store = store
        self._draft: Draft | None = None
        self._covered: set[str] = set()
        self._senders: set[Group] = set()
        self._stages: set[Group] = set()  # alive when it began, and so perhaps yet to send
        self._receiving = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def is_whole(self) -> bool:
        return self.schema.is_whole(self._covered)

    @property
    def falls_short(self) -> bool:
        return not self.failure and self.step.falls_short

    @property
    def outlasts_silence(self) -> bool:
        """Nothing can ask the sender of an upload whether it is alive, so its silence ends no step."""
        return self.falls_short or self.has_uploads

    @property
    def extent(self) -> str:
        required, drafters, covered = self.schema.required, self.schema.drafters, self._covered
        extent = f"{len(required & covered)} of {len(required)} tensors"
        return f"{extent} and {len(drafters & covered)} of the drafter's" if drafters & covered else extent

    @property
    def is_empty(self) -> bool:
        return not (self._draft or self._receiving)

    async def expect(self, groups: Iterable[Group]) -> None:
        """A trainer's pipeline stages each have a group. One that was lost before now is an earlier trainer's."""
        idle = [group for group in groups if not group.is_busy]
        await asyncio.gather(*(group.is_alive() for group in idle))
        self._stages = {group for group in idle if not group.left}

    def fail(self, reason: str) -> None:
        """Forget what has come. Later buckets count only if they make a whole model by themselves."""
        if self._draft:
            self._draft.discard()
        self.failure, self.is_superseded = self.failure or reason, False
        self.step.has_failed, self.has_uploads = True, False
        self._draft, self._covered, self._senders, self.version = None, set(), set(), None

    def supersede(self, reason: str) -> None:
        self.fail(reason)
        self.is_superseded = True

    def notice_lost_senders(self) -> None:
        if gone := [each for each in self._senders if each.left]:
            self.fail(f"group {gone[0].spec.name}: {gone[0].left}")

    async def receive(self, source: Group | Upload, bucket: Bucket, is_held: bool) -> None:
        """Unless a pause or a `begin` holds it open, an update that has failed refuses the rest of its step."""
        self.notice_lost_senders()  # what comes now is another trainer's
        bucket = self._as_staged(bucket)
        if self.failure and not is_held:
            refusal = f"this step was discarded: {self.failure}; send it again from its start"
            bucket = replace(bucket, refusal=bucket.refusal or refusal)
        self.step.add(self.schema.held_by(bucket.names), bucket.version, None if bucket.upload else source)
        self.is_superseded = False
        self._receiving += 1
        self._idle.clear()
        try:
            await self._receive(source, bucket)
        except UpdateFailed as error:
            self.fail(str(error))
            raise
        finally:
            self._receiving -= 1
            if not self._receiving:
                self._idle.set()

    def ends_before(self, bucket: Bucket) -> bool:
        return self.step.ends_before(self.schema.held_by(self._as_staged(bucket).names), bucket.version)

    def drop_if_abandoned(self) -> None:
        if not (self._receiving or self.is_whole):
            self.notice_lost_senders()

    async def give_up(self, reason: str) -> None:
        """Leaves the groups too, or a trainer that wakes would send the rest as a step of its own."""
        groups = self._senders | self._stages
        self.fail(reason)
        await asyncio.gather(*(group.leave(reason) for group in groups))

    async def is_midway(self, is_begun: bool) -> bool:
        """Whether a live trainer seems to have more to send. It waits for any bucket in progress."""
        was_receiving = bool(self._receiving)
        await self._idle.wait()
        if self.is_whole or not self._draft or not (is_begun or was_receiving or self.falls_short):
            return False
        await self._probe_trainers()
        return not self.failure

    async def end(self) -> Draft | None:
        """Hands over what has come, if anything has. Raises UpdateFailed if it must not be committed."""
        await self._idle.wait()
        if not self.is_whole:
            await self._probe_trainers()
            if self.failure and not self.is_superseded:
                self.supersede(self.failure)
                raise UpdateFailed(f"the update was discarded: {self.failure}")
        draft, self._draft = self._draft, None
        return draft

    def _as_staged(self, bucket: Bucket) -> Bucket:
        names = (self.schema.staged_name(name, bucket.selector or "all") for name in bucket.names)
        tensors = [Incoming(name, each.dtype, each.shape) for name, each in zip(names, bucket.tensors, strict=True)]
        return replace(bucket, tensors=tensors)

    async def _probe_trainers(self) -> None:
        self.drop_if_abandoned()
        groups = self._senders | self._stages if self._draft and not self.failure else set()
        await asyncio.gather(*(group.is_alive() for group in groups))
        if gone := [group for group in groups if group.left]:
            self.fail(f"the trainer of group {gone[0].spec.name} was lost ({gone[0].left})")

    async def _receive(self, source: Group | Upload, bucket: Bucket) -> None:
        kept = [tensor for tensor in bucket.tensors if not self.schema.is_ignored(tensor.name)]
        try:
            if bucket.refusal:
                raise UpdateFailed(bucket.refusal)
            draft, offsets = self._place(kept)
        except (UpdateFailed, OSError) as error:
            await source.receive(Receive(bucket.tensors, bucket.flattened, None, {}))
            raise UpdateFailed(str(error)) from None
        if isinstance(source, Group):
            self._senders.add(source)
        else:
            self.has_uploads = True
        await source.receive(Receive(bucket.tensors, bucket.flattened, str(draft.writer.path), offsets))
        if draft is not self._draft:
            raise UpdateFailed(f"the update was discarded: {self.failure}")
        held = self.schema.held_by(offsets)
        if not self._covered.isdisjoint(held):  # the trainer has started over, and may stop half-way this time
            self._covered = set()
        self._covered.update(held)
        if bucket.version is not None:
            self.version = bucket.version

    def _place(self, tensors: list[Incoming]) -> tuple[Draft, dict[str, int]]:
        self._draft = self._draft or Draft.create(self._store, self.schema)
        offsets = {}
        for tensor in tensors:
            dtype = (DTYPES | ID_DTYPES).get(tensor.dtype, tensor.dtype.lower())
            self.schema.check_tensor(tensor.name, dtype, tensor.shape)
            offsets[tensor.name] = self._draft.writer.place(tensor.name, dtype, tensor.shape)
        return self._draft, offsets
