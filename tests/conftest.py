import pytest

from tests.checkpoints import tiny_model
from tests.heads import tiny_target


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Deep enough for a head to tap."""
    return tiny_target(tmp_path_factory.mktemp("target"))
