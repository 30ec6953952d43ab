"""Fleets that the tests of this folder share. Each test starts with the weights `old`, under the version "0"."""

import shutil

import pytest
from safetensors.torch import save_file

from tests.checkpoints import tiny_model
from tests.disagg.weights.support import LONG, POOL, Weights, load, rows
from tests.disagg.weights.trainer import weights_of
from tests.fleet import Fleet
from tests.served import ALL_REMOTE


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="package")
def launched(tmp_path_factory, store):
    folder = tiny_model(tmp_path_factory.mktemp("old"), **LONG)
    with Fleet(folder, *POOL, *ALL_REMOTE, "--weights-dir", store, "--bucket-timeout", 300) as fleet:
        yield fleet, Weights(folder, rows(fleet))


@pytest.fixture(scope="package")
def old(launched):
    return launched[1]


@pytest.fixture(scope="package")
def second(tmp_path_factory):
    """A colocated fleet with little patience for trainers."""
    folder = tiny_model(tmp_path_factory.mktemp("new"), seed=1, shard_size="40KB", **LONG)
    with Fleet(folder, *POOL, "--prefill-workers", 0, "--trainer-timeout", 2, "--bucket-timeout", 1) as fleet:
        yield fleet, Weights(folder, rows(fleet))


@pytest.fixture(scope="package")
def new(second, old):
    assert second[1].rows != old.rows
    return second[1]


def reset(fleet, old):
    fleet.post("/abort_request", {"abort_all": True})
    fleet.post("/continue_generation")
    fleet.post("/resume_memory_occupation")
    load(fleet, old.folder, "0")
    return fleet


@pytest.fixture
def fleet(launched, old):
    return reset(launched[0], old)


@pytest.fixture
def impatient(second, old):
    return reset(second[0], old)


@pytest.fixture
def edited(tmp_path):
    """Copies a checkpoint into one file, with tensors replaced, added or, if None, left out."""

    def copy(folder, tensors=None):
        target = shutil.copytree(
            folder, tmp_path / "edited", ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True
        )
        weights = weights_of(folder) | (tensors or {})
        save_file({name: value for name, value in weights.items() if value is not None}, target / "model.safetensors")
        return target

    return copy
