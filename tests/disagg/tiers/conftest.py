import pytest

from tests.disagg.tiers.valkey import Valkey


@pytest.fixture
def valkey(tmp_path):
    server = Valkey(tmp_path)
    yield server
    server.kill()
