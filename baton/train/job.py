"""The whole job within its time: generate, train, publish, measure.

Generation stops early if its replies fill their share of the disk. Training then catches up with it, and the next
round's replies replace the oldest.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from baton.train.corpus import CorpusWriter, Sample, read_shard
from baton.train.folder import Folder
from baton.train.generate import Clock, Deadline, Reply, Task, generate
from baton.train.prompts import REPLY_TOKENS, GivenPrompts, Supply, WrittenPrompts
from baton.train.recorder import Recorder
from baton.train.students import Eagle3Student, MultiLayerStudent, Student
from baton.train.text import ModelText
from baton.train.trainer import Trainer
from engine.assemble import Engine, assemble
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.identity import digest_of
from engine.limits import GIB
from engine.machine.cores import usable_cores
from engine.request import RequestStats
from engine.settings import Settings
from engine.weights.checkpoint import Checkpoint
from engine.weights.files import model_folder

_CONTEXT_LENGTH = 2048
_GENERATION_SHARE = 0.45  # of the time for generation and training
_SAVE_SECONDS = 30.0
_MOST_ROWS = 128
_WEIGHTS_PER_SECOND = 2e11  # times tokens, roughly, on a small machine


@dataclass(frozen=True)
class Order:
    settings: Settings  # the model, and where it runs
    output: Path
    seconds: float  # for the whole job, earlier runs of it included
    multi_layer: bool = False
    prompts: list[list[int]] | None = None  # None has the model write them
    draft_vocab_size: int | None = None
    most_disk_bytes: int = 16 * GIB


@dataclass(frozen=True)
class Report:
    reply_tokens: int
    steps: int
    draft_vocab_size: int
    draft_steps: int
    held_out_prompts: int
    accepted_length: float | None  # tokens for each verify step; None if no time was left to measure it
    seconds: float


# Called often, with the phase, the seconds spent on the whole job, and a few words on how it goes.
OnProgress = Callable[[str, float, str], object]


def train_draft(
    order: Order, text: ModelText, on_progress: OnProgress, clock: Clock = time.monotonic, started: float | None = None
) -> Report:
    """`started` is when, by `clock`, this run began."""
    started, folder = clock() if started is None else started, Folder(order.output)
    try:
        with folder.claimed():
            return _Job(order, text, folder, on_progress, clock, started).run()
    except OSError as error:
        raise LaunchError(f"cannot use {error.filename or order.output}: {error.strerror}") from None


class _Job:
    def __init__(
        self, order: Order, text: ModelText, folder: Folder, on_progress: OnProgress, clock: Clock, started: float
    ) -> None:
        self._order, self._folder, self._on_progress = order, folder, on_progress
        self._kind: type[Student] = MultiLayerStudent if order.multi_layer else Eagle3Student
        digest = xxhash.xxh3_128_hexdigest(repr(order.prompts).encode()) if order.prompts else ""
        self._state = state = folder.resume(self._kind.kind, digest)
        origin = started - state.seconds
        self._now: Clock = lambda: clock() - origin
        self._target = model_folder(order.settings.model.model_path)
        self._config = load_config(self._target)
        context_length = min(_CONTEXT_LENGTH, self._config.max_positions)
        self._settings = order.settings.replace(context_length=context_length, mem_fraction_static=0.5)
        self._supply: Supply = (
            WrittenPrompts(text, context_length, state.held_out)
            if order.prompts is None
            else GivenPrompts(text, context_length, order.prompts)
        )
        self._load_seconds = 0.0
        self._measured_prompts = 0

    def run(self) -> Report:
        state = self._state
        while True:
            self._generation_round()
            steps, draft_vocab_size = self._training_round()
            if state.generated >= 1:
                break
        accepted_length = self._measure()
        self._folder.finish()
        draft_steps, held_out = self._kind.draft_steps, self._measured_prompts
        return Report(state.reply_tokens, steps, draft_vocab_size, draft_steps, held_out, accepted_length, self._now())

    # Time

    @property
    def _end(self) -> float:
        """Leaves time to delete the replies and exit."""
        return 0.995 * self._order.seconds - 3

    def _seconds_left(self) -> tuple[float, float]:
        """For generation and for training, after what publishing and measuring will take."""
        state, measuring = self._state, 0.08 * self._order.seconds
        if state.reply_tokens:  # verifying drafts computes about three tokens for each one kept
            tokens = 3 * len(state.held_out) * REPLY_TOKENS
            measuring = min(measuring, tokens * state.generation_seconds / state.reply_tokens)
        left = max(0.0, self._end - self._now() - measuring - 2 * self._load_seconds)
        generation = _GENERATION_SHARE * (1 - state.generated)
        training = (1 - _GENERATION_SHARE) * (1 - state.trained)
        share = generation / (generation + training) if generation else 0.0
        return left * share, left * (1 - share)

    def _save(self) -> None:
        self._state.seconds = self._now()
        self._folder.save(self._state)

    def _engine(self, settings: Settings, recorder: Recorder | None = None) -> closing[Engine]:
        began = self._now()
        engine = assemble(settings, lambda part: self._on_progress("Loading", self._now(), f"{part:.0%}"), recorder)
        self._load_seconds = self._now() - began
        return closing(engine)

    # Generation

    def _generation_round(self) -> None:
        """Loads the model even if a resumed job has only training left, to see that it is the same."""
        state, recorder = self._state, Recorder(self._kind.recorded_layers(self._config))
        # A batch is no wider than the time can fill with whole replies.
        tokens = self._seconds_left()[0] * _WEIGHTS_PER_SECOND / Checkpoint(self._target).numbers
        rows = min(max(int(tokens / (4 * REPLY_TOKENS)), 2), _MOST_ROWS)
        settings = self._settings.replace(
            disable_overlap_schedule=True, disable_radix_cache=True, max_running_requests=rows
        )
        with self._engine(settings, recorder) as engine:
            # Not the whole identity: a job may go on with another device or release.
            model = digest_of(engine.config.arithmetic, engine.weights.identity.checkpoint, "")
            if state.model not in ("", model):
                raise self._folder.mismatch("is for another model")
            state.model = model
            if any(max(prompt) >= engine.config.vocab_size for prompt in state.held_out):  # kernels trust their ids
                raise self._folder.mismatch("is damaged (it holds out tokens that the model lacks)")
            if not state.held_out:
                self._hold_out(engine)
            if state.generating:
                self._generate(engine, recorder)
        if not state.shards:
            raise LaunchError("the time ran out before the model had written any reply; raise --minutes")

    def _hold_out(self, engine: Engine) -> None:
        tasks, deadline = self._supply.held_out_tasks(), Deadline(self._now, self._now() + self._seconds_left()[0] / 8)
        written = generate(
            engine,
            (task for task in tasks if task.opener is not None),
            deadline,
            lambda: self._on_progress("Writing held-out prompts", self._now(), ""),
        )
        replies = {id(reply.task): reply for reply in written}
        self._state.held_out += [self._supply.prompt_from(replies.get(id(task), Reply(task))) for task in tasks]

    def _generate(self, engine: Engine, recorder: Recorder) -> None:
        state, began, seconds = self._state, self._now(), self._seconds_left()[0]
        before, corpus = copy(state), CorpusWriter(self._folder, state, self._order.most_disk_bytes)
        deadline, saved = Deadline(self._now, began + seconds), began

        def tasks() -> Iterator[Task]:
            for task in self._supply.tasks(state.tasks):
                state.tasks += 1
                yield task

        def on_step() -> None:
            self._on_progress("Generating", self._now(), f"{state.reply_tokens:,} tokens of replies")

        def save() -> None:
            elapsed = self._now() - began
            state.generation_seconds = before.generation_seconds + elapsed
            state.generated = _advanced(before.generated, 1, elapsed, seconds)
            corpus.flush()
            self._save()

        try:
            for reply in generate(engine, tasks(), deadline, on_step, recorder):
                if reply.task.opener is not None:
                    self._supply.offer(reply)
                elif reply.states is not None:
                    tokens = torch.tensor(reply.task.prompt + reply.tokens)
                    corpus.add(Sample(tokens, len(reply.task.prompt), reply.states))
                    state.reply_tokens += len(reply.tokens)
                if corpus.shard_is_full or self._now() - saved > _SAVE_SECONDS:
                    save()
                    saved = self._now()
                if corpus.is_full:
                    break
        finally:
            save()
        if not state.shards:  # leaves the job able to go on with more time
            state.generated = 0
        elif not corpus.is_full:
            state.generated = 1
        state.generating = not state.shards
        self._save()

    # Training

    def _training_round(self) -> tuple[int, int]:
        """Gives the steps so far and the size of the draft vocabulary."""
        state, order = self._state, self._order
        torch.set_num_threads(order.settings.compute.threads or usable_cores())  # a device leaves torch one
        layers = len(self._kind.recorded_layers(self._config))
        samples = [sample for shard in self._folder.shards(state) for sample in read_shard(shard, self._config, layers)]
        trainer = Trainer(self._kind, self._target, samples, order.draft_vocab_size, self._folder.checkpoint)
        if state.trained < state.generated:
            self._train(trainer)
        if state.generated < 1:
            state.generating, state.first_fresh_shard = True, state.shards
            self._save()
        else:
            trainer.publish(self._folder.path)
        return trainer.steps, len(trainer.teacher.vocabulary)

    def _train(self, trainer: Trainer) -> None:
        state, began, before = self._state, self._now(), self._state.trained
        seconds = self._seconds_left()[1] * (state.generated - before) / (1 - before)
        deadline, next_save = Deadline(self._now, began + seconds), began + _SAVE_SECONDS

        def save() -> None:
            trainer.save()
            self._save()

        try:
            for batch in trainer.batches():
                if not deadline.allows_step():
                    break
                trainer.step(batch, state.trained)
                now = self._now()
                state.trained = _advanced(before, state.generated, now - began, seconds)
                self._on_progress("Training", now, f"step {trainer.steps}, first draft agrees {trainer.agreement:.0%}")
                if now > next_save:
                    save()
                    next_save = now + max(_SAVE_SECONDS, 50 * (self._now() - now))  # a large head saves less often
            if not trainer.steps:
                raise LaunchError("the time ran out before training began; raise --minutes")
            state.trained = state.generated
        finally:
            save()

    # Measuring

    def _measure(self) -> float | None:
        if self._now() + self._load_seconds > self._end:
            return None
        settings = self._settings.replace(
            speculative_algorithm="EAGLE" if self._order.multi_layer else "EAGLE3",
            enable_multi_layer_eagle=self._order.multi_layer,
            speculative_draft_model_path=str(self._folder.path.resolve()),
            speculative_num_steps=self._kind.draft_steps,
            max_running_requests=8,  # if time runs short, a few whole replies say more than many beginnings
        )
        tasks, stats = (self._supply.task(prompt, 0) for prompt in self._state.held_out), RequestStats()

        def on_step() -> None:
            self._on_progress("Measuring", self._now(), f"{len(self._state.held_out)} held-out prompts")

        with self._engine(settings) as engine:
            for reply in generate(engine, tasks, Deadline(self._now, self._end), on_step):
                stats.add(reply.stats)
                self._measured_prompts += reply.stats.verify_steps > 0
        return 1 + stats.accepted_tokens / stats.verify_steps if stats.verify_steps else None


def _advanced(start: float, end: float, elapsed: float, seconds: float) -> float:
    return start + (end - start) * elapsed / seconds if elapsed < seconds else end
