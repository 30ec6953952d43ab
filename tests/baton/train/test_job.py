"""Whole jobs on a tiny model. Time is counted in steps, so every run does the same work."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch

from baton.train.corpus import read_shard
from baton.train.folder import Folder
from baton.train.generate import Reply
from baton.train.job import Order, train_draft
from baton.train.prompts import GivenPrompts, WrittenPrompts
from baton.train.students import Eagle3Student
from baton.train.text import ModelText
from baton.train.trainer import Trainer
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.settings import Settings
from tests.checkpoints import VOCAB, tiny_model

PROMPTS = [[1 + index % 7, 2 + index % 11, 3 + index % 13, index] for index in range(80)]
STEP_SECONDS = {"Generating": 0.25, "Training": 1, "Writing held-out prompts": 0.1, "Measuring": 0.02, "Loading": 0}


class Run:
    """One run of a job, whose clock moves with each step. `watch` sees the run after each."""

    def __init__(self, order, watch=lambda run: None):
        self.order, self.watch = order, watch
        self.now, self.steps, self.phases = 0.0, Counter(), []

    def __call__(self):
        return train_draft(self.order, ModelText(self.order.settings.model), self.on_progress, lambda: self.now)

    def on_progress(self, phase, spent, detail):
        self.now += STEP_SECONDS[phase]
        self.steps[phase] += 1
        if self.phases[-1:] != [phase]:
            self.phases.append(phase)
        self.watch(self)


def interrupt(order, phase, step):
    def watch(run):
        if run.steps[phase] == step:
            raise KeyboardInterrupt

    run = Run(order, watch)
    with pytest.raises(KeyboardInterrupt):
        run()
    return run


@pytest.fixture
def order(target, tmp_path):
    return Order(Settings.of(model_path=str(target), threads=1), tmp_path / "head", 100, prompts=PROMPTS)


@pytest.mark.parametrize("multi_layer", [False, True])
@pytest.mark.slow_except("False")
def test_training_raises_the_accepted_length_within_the_time(order, multi_layer, tmp_path, monkeypatch):
    run = Run(replace(order, multi_layer=multi_layer, seconds=150))
    report = run()
    assert 130 < run.now == report.seconds < 150
    assert report.held_out_prompts == 8
    assert sorted(path.name for path in order.output.iterdir()) == ["config.json", "model.safetensors"]

    monkeypatch.setattr(Trainer, "step", lambda trainer, batch, progress: setattr(trainer, "steps", 1))
    untrained = Run(replace(run.order, output=tmp_path / "untrained", seconds=20))()
    assert report.accepted_length > untrained.accepted_length + 0.15


def test_a_job_resumes_in_either_phase_and_counts_its_earlier_time(order):
    first = interrupt(order, "Generating", 120)
    second = interrupt(order, "Training", 20)
    third = Run(order)
    report = third()
    assert 0 < second.steps["Generating"] < 120
    assert third.steps["Generating"] == 0
    assert report.steps == 20 + third.steps["Training"]
    assert report.seconds == pytest.approx(first.now + second.now + third.now)
    assert 85 < report.seconds < 100


@pytest.mark.slow
def test_a_kill_loses_only_what_came_after_the_last_save(order, tmp_path):
    killed = tmp_path / "killed"

    def watch(run):
        if run.steps["Training"] == 40 and not killed.exists():
            shutil.copytree(order.output, killed)
            (killed / "baton-training" / "trainer.pt.partial").write_bytes(b"cut short")

    Run(order, watch)()
    resumed = Run(replace(order, output=killed))
    kept = resumed().steps - resumed.steps["Training"]
    assert 30 <= kept < 40


def test_a_resumed_trainer_takes_the_same_step(order, target):
    interrupt(order, "Training", 5)
    folder = Folder(order.output)
    samples = read_shard(folder.shard(0), load_config(target), 3)
    first = Trainer(Eagle3Student, target, samples, None, folder.checkpoint)
    batch = next(first.batches())
    first.step(batch, 0)
    first.save()
    second = Trainer(Eagle3Student, target, samples[:1], 50, folder.checkpoint)
    for trainer in first, second:
        trainer.step(batch, 0)
    torch.testing.assert_close(first.student.state_dict(), second.student.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_replies_stay_within_their_share_of_the_disk(order):
    sizes = []

    def watch(run):
        sizes.append(sum(path.stat().st_size for path in order.output.glob("*/replies-*")))

    run = Run(replace(order, most_disk_bytes=1_000_000), watch)
    report = run()
    assert run.phases.count("Training") >= 3
    assert 800_000 < max(sizes) < 1_250_000 < report.reply_tokens * 3 * 48 * 2 / 2
    assert 85 < report.seconds < 100


def test_an_unfinished_job_of_another_sort_is_refused_and_kept(order, tmp_path):
    interrupt(order, "Training", 2)
    path = order.output / "baton-training" / "state.json"
    saved = path.read_text()
    other = tiny_model(tmp_path / "other", seed=1, num_hidden_layers=4, max_position_embeddings=96)
    for change, message in [
        ({"multi_layer": True}, "kind EAGLE3, not multi-layer"),
        ({"prompts": None}, "other prompts"),
        ({"prompts": PROMPTS[1:]}, "other prompts"),
        ({"settings": Settings.of(model_path=str(other))}, "another model"),
    ]:
        with pytest.raises(LaunchError, match=message):
            Run(replace(order, **change))()
        assert path.read_text() == saved
    for change, message in [
        ({"version": 3}, "format version 3"),
        ({"shards": "x"}, "damaged"),
        ({"shards": 99}, "missing"),
        ({"held_out": [[VOCAB]]}, "tokens that the model lacks"),
    ]:
        path.write_text(json.dumps(json.loads(saved) | change))
        with pytest.raises(LaunchError, match=message):
            Run(order)()


def test_a_job_of_format_1_goes_on_although_its_prompts_get_other_ids(order):
    interrupt(order, "Training", 2)
    path = order.output / "baton-training" / "state.json"
    path.write_text(json.dumps(saved := json.loads(path.read_text()) | {"version": 1}))
    with pytest.raises(LaunchError, match="other prompts"):
        Run(replace(order, prompts=None))()
    interrupt(replace(order, prompts=[[9, *prompt] for prompt in PROMPTS]), "Training", 1)
    state = json.loads(path.read_text())
    assert (state["version"], state["shards"]) == (2, saved["shards"]) and state["seconds"] > saved["seconds"]


def test_a_folder_that_is_not_ours_is_left_alone(order):
    order.output.mkdir()
    (order.output / "config.json").write_text("mine")
    for output in order.output, order.output / "config.json":
        with pytest.raises(LaunchError, match="holds no unfinished job"):
            Run(replace(order, output=output))()
    assert [path.read_text() for path in order.output.iterdir()] == ["mine"]


def test_two_jobs_cannot_share_a_folder(order):
    with Folder(order.output).claimed(), pytest.raises(LaunchError, match="another train-draft"):
        Run(order)()


def test_too_little_time_is_an_error_and_more_time_mends_it(order):
    with pytest.raises(LaunchError, match="raise --minutes"):
        Run(replace(order, seconds=1))()
    assert Run(replace(order, seconds=30))().steps > 5


@pytest.mark.slow
def test_an_untrained_head_is_never_published(order):
    interrupt(order, "Generating", 120)
    with pytest.raises(LaunchError, match="before training began"):
        Run(replace(order, seconds=10))()
    assert not (order.output / "config.json").exists()
    assert Run(order)().steps > 5


def test_held_out_prompts_are_never_trained_on(order):
    supply = GivenPrompts(ModelText(order.settings.model), 96, PROMPTS + PROMPTS)
    held_out = [task.prompt for task in supply.held_out_tasks()]
    tasks = list(islice(supply.tasks(0), 500))
    assert sorted(held_out + [task.prompt for task in tasks if task.params.temperature == 0]) == sorted(PROMPTS)
    assert not any(task.prompt in held_out for task in tasks)


def test_a_long_prompt_keeps_its_two_ends(order):
    task = WrittenPrompts(ModelText(order.settings.model), 16, []).task(list(range(100)), 0)
    assert (task.prompt, task.params.max_new_tokens) == ([0, 1, 2, 3, 96, 97, 98, 99], 8)


def test_a_written_prompt_ends_with_a_whole_sentence_and_is_answered_unless_held_out(order):
    text = ModelText(order.settings.model)
    assert text.decode(text.encode_opener("How do")) == "user: How do"
    held_out = text.encode_chat([{"role": "user", "content": "How do bees fly?"}])
    supply = WrittenPrompts(text, 512, [held_out])
    for words in " bees fly? And", " cats purr? And":
        tokens = text.encode_opener(words)[len("user: ") :]
        supply.offer(Reply(supply.task([1], 1, opener="How do"), tokens))
    *answers, writing = islice(supply.tasks(0), 3)
    assert [text.decode(task.prompt) for task in answers] == ["user: How do cats purr?\nassistant: "] * 2
    assert writing.opener
