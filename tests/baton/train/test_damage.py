"""Whatever an unfinished job's files hold, it goes on or stops with one clear line."""

import json
from functools import partial

import msgspec
import pytest
import torch

from baton.train.batches import pack
from baton.train.corpus import CorpusWriter, Sample, read_shard
from baton.train.folder import Folder, State
from baton.train.students import Eagle3Student
from baton.train.trainer import Trainer
from engine.errors import LaunchError
from engine.families.config import load_config
from engine.weights.torch_file import read_torch_file
from tests.engine.mutations import ODD, assert_read_or_refused, mutated

TENSORS = [torch.tensor(each) for each in (3, [], [0], [-1, 13], [6, 6], [4, 5], [10**9] * 12, [0.5, 2], [[1, 2]])]
SAMPLES = [Sample(torch.arange(6) + first, 2, torch.randn(5, 3 * 48).bfloat16()) for first in (3, 40)]


@pytest.fixture(params=[25, pytest.param(300, marks=pytest.mark.slow)])
def check(request):
    return partial(assert_read_or_refused, error=LaunchError, times=request.param)


@pytest.fixture
def job(tmp_path):
    folder, state = Folder(tmp_path), State(kind="EAGLE3", prompts="", held_out=[[1, 2]])
    with folder.claimed():
        corpus = CorpusWriter(folder, state, 1 << 20)
        for sample in SAMPLES:
            corpus.add(sample)
        corpus.flush()
        yield folder, state


def test_its_state(job, check):
    folder, state = job

    def trial(rng):
        folder.checkpoint.with_name("state.json").write_text(json.dumps(mutated(msgspec.to_builtins(state), rng)))
        found = folder.resume("EAGLE3", "")
        assert len(list(folder.shards(found))) <= 1 and found.seconds >= 0 and 0 <= found.trained <= 1
        assert all(prompt and min(prompt) >= 0 for prompt in found.held_out)

    check(trial)


def test_its_replies_and_its_trainer(job, check, target):
    torch.set_num_threads(1)
    (folder, _), spec = job, load_config(target)
    trainer = Trainer(Eagle3Student, target, SAMPLES, 16, folder.checkpoint)
    trainer.step(pack(SAMPLES, 48), 0)
    trainer.save()
    whole = {path: read_torch_file(path) for path in (folder.shard(0), folder.checkpoint)}

    def trial(rng):
        chosen = rng.choice(list(whole))
        for path, saved in whole.items():
            path.unlink()  # it is still mapped
            torch.save(mutated(saved, rng, odd=ODD + 3 * TENSORS) if path == chosen else saved, path)
        samples = read_shard(folder.shard(0), spec, 3)
        Trainer(Eagle3Student, target, samples, None, folder.checkpoint).step(pack(samples, 48), 0)

    check(trial)
