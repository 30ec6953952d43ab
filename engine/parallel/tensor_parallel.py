"""Tensor parallelism: the leader alone schedules, and its followers repeat each call that it makes to its executor.

Pages leave and enter the group whole, in the layout of a single rank, so workers may differ in their number of ranks.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import mul
from pathlib import Path

import msgspec
import torch
from msgspec import Struct
from torch import Tensor

from engine.execute.executor import DeviceExecutor, DeviceStep
from engine.layers.decoder import Decoder
from engine.loop import OnWait
from engine.machine.memory import MemoryTag
from engine.parallel.group import RankGroup
from engine.schedule.plan import Masks, Plan, Result
from engine.settings import ComputeSettings, SpeculationSettings
from engine.spec.drafter import Drafter
from engine.trace.tracer import Tracer
from engine.weights.checkpoint import LazyTensor, list_file
from engine.weights.live import LiveWeights


class Launch(Struct, tag=True):
    plan: Plan


class Sample(Struct, tag=True):
    masks: Masks


class Collect(Struct, tag=True):
    pass


class ReadPages(Struct, tag=True):
    pages: list[int]
    rolling: bool


class WritePages(Struct, tag=True):
    pages: list[int]
    rolling: bool


class ReplaceWeights(Struct, tag=True):
    digest: str
    shapes: dict[str, tuple[int, ...]]
    path: str | None  # None across hosts: the leader then broadcasts each tensor, as all ranks read them in one order
    restores: bool


class Release(Struct, tag=True):
    memory: MemoryTag


class Resume(Struct, tag=True):
    pass


class Ask(Struct, tag=True):
    question: bytes  # from code outside the engine, to its like on each rank


Command = Launch | Sample | Collect | ReadPages | WritePages | ReplaceWeights | Release | Resume | Ask
Answer = Callable[[bytes], bytes]


class LeadingExecutor(DeviceExecutor):
    def __init__(
        self,
        target: Decoder,
        drafter: Drafter,
        compute: ComputeSettings,
        speculation: SpeculationSettings,
        tracer: Tracer,
        group: RankGroup,
    ) -> None:
        super().__init__(target, drafter, compute, speculation, tracer, group.watchdog)
        self._group = group

    def keep_alive(self) -> None:
        self._group.broadcast()

    def _launch(self, plan: Plan, after_pause: bool) -> DeviceStep:
        self._tell(Launch(plan))
        return super()._launch(plan, after_pause)

    def sample(self, step: DeviceStep, masks: Masks) -> None:
        self._tell(Sample(masks))
        super().sample(step, masks)

    def collect(self, step: DeviceStep) -> Result:
        self._tell(Collect())
        return super().collect(step)

    def load_pages(self, pages: Sequence[int], rolling: bool) -> Tensor:
        memory = self.space.memory(rolling)
        if max(memory.sharers) == 1:
            return super().load_pages(pages, rolling)
        self._tell(ReadPages(list(pages), rolling))
        shards = [shard.split(memory.widths, dim=1) for shard in self._group.gather(super().load_pages(pages, rolling))]
        return torch.cat([shard[piece] for piece, ranks in enumerate(memory.sharers) for shard in shards[:ranks]], 1)

    def store_pages(self, pages: Sequence[int], whole: Tensor, rolling: bool) -> None:
        self._tell(WritePages(list(pages), rolling))
        memory = self.space.memory(rolling)
        whole_pieces = whole.split(list(map(mul, memory.widths, memory.sharers)), dim=1)
        pieces = list(map(partial(torch.tensor_split, dim=1), whole_pieces, memory.sharers))
        shards = [torch.cat([each[rank % len(each)] for each in pieces], dim=1) for rank in range(self._group.size)]
        self._group.scatter(mine := torch.empty_like(shards[0]), shards)
        super().store_pages(pages, mine, rolling)

    @contextmanager
    def loading(self, path: Path | None, digest: str, restores: bool) -> Iterator[list[LazyTensor]]:
        """The followers load their parts meanwhile."""
        tensors, relays = list_file(path) if path else [], self._group.rendezvous.spans_hosts
        shapes = {name: shape for name, shape, _ in tensors}
        self._tell(ReplaceWeights(digest, shapes, str(path) if path and not relays else None, restores))
        yield [(name, shape, partial(_send, self._group, read) if relays else read) for name, shape, read in tensors]
        self._group.gather(torch.zeros(1))

    def release(self, tag: MemoryTag, on_wait: OnWait = lambda: None) -> None:
        self._tell(Release(tag))
        super().release(tag, on_wait)
        self._group.gather(torch.zeros(1))

    def resume(self) -> None:
        self._tell(Resume())
        super().resume()
        self._group.gather(torch.zeros(1))

    def ask_all(self, question: bytes, answer: Answer) -> list[bytes]:
        """Every rank's answer, each given at this place among its executor's calls."""
        self._tell(Ask(question))
        return _gather_bytes(self._group, answer(question))

    def _tell(self, command: Command) -> None:
        self._group.broadcast(msgspec.msgpack.encode(command))


def follow(executor: DeviceExecutor, weights: LiveWeights, group: RankGroup, answer: Answer | None = None) -> None:
    """Runs until the group fails. The leader's empty broadcasts keep an idle follower inside its deadline."""
    commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
    steps: deque[DeviceStep] = deque()
    while True:
        with executor.tracer.waiting("await leader"):
            data = group.broadcast()
        match commands.decode(data) if data else None:
            case Launch(plan):
                steps.append(executor.launch(plan, after_pause=True))
            case Sample(masks):
                steps[-1].sample(masks)
            case Collect():
                steps.popleft().result(lambda: None)
            case ReadPages(pages, rolling):
                group.gather(executor.load_pages(pages, rolling))
            case WritePages(pages, rolling):
                own = executor.space.memory(rolling).pages
                group.scatter(mine := torch.empty(len(pages), own.shape[1], dtype=own.dtype))
                executor.store_pages(pages, mine, rolling)
            case ReplaceWeights(digest, shapes, path, restores):
                executor.wait_until_idle()
                relayed: list[LazyTensor] = [
                    (name, shape, partial(_receive, group, shape)) for name, shape in shapes.items()
                ]
                weights.load(list_file(Path(path)) if path else relayed, digest, restores, lambda: None)
                group.gather(torch.zeros(1))
            case Release(tag):
                executor.release(tag)
                group.gather(torch.zeros(1))
            case Resume():
                executor.resume()
                group.gather(torch.zeros(1))
            case Ask(question):
                assert answer
                _gather_bytes(group, answer(question))


def _gather_bytes(group: RankGroup, mine: bytes) -> list[bytes]:
    """Every rank's, on the leader."""
    sizes = list(map(int, group.gather(torch.tensor([len(mine)]))))
    if not (longest := int(group.broadcast(b"%d" % max(sizes) if sizes else b""))):
        return [b""] * len(sizes)
    padded = group.gather(torch.frombuffer(bytearray(mine.ljust(longest)), dtype=torch.uint8))
    return [each[:size].numpy().tobytes() for each, size in zip(padded, sizes, strict=True)]


def _send(group: RankGroup, read: Callable[[], Tensor]) -> Tensor:
    tensor = read()
    group.broadcast(str(tensor.dtype).removeprefix("torch.").encode())
    group.broadcast(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor


def _receive(group: RankGroup, shape: tuple[int, ...]) -> Tensor:
    dtype = getattr(torch, group.broadcast().decode())
    return torch.frombuffer(group.broadcast(), dtype=dtype).view(shape)
