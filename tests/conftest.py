import gc
import re

import pytest

import tests.processes  # noqa: F401  (lets every test's children import the tests)
from tests.checkpoints import tiny_model
from tests.heads import tiny_target


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_except")) and not re.search(quick.args[0], item.callspec.id):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch, transformers and every test, for seconds


@pytest.fixture(scope="session", autouse=True)
def state_away_from_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("BATON_STATE_STORE", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Deep enough for a head to tap."""
    return tiny_target(tmp_path_factory.mktemp("target"))
