import pytest

from engine.process import child
from engine.process.fork_server import ForkServer
from tests.checkpoints import write_tokenizer
from tests.pairs.trial import Trial

# Each fleet would otherwise import these again.
_PRELOAD = "tests.pairs.hold", "tests.pairs.host", "baton.library.calls", "baton.launch.service", "xgrammar", "redis"


@pytest.fixture(scope="session")
def own_fork_server():
    """So that no other test's workers have hold.py."""
    server = ForkServer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "server", server)
        first = child.Child("preload", "platform:node", preload=_PRELOAD)
    assert first.has_ended(within=200) and first.news["code"] == 0, first.cause
    yield server
    server.close()


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def trial(own_fork_server, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(child, "server", own_fork_server)
    monkeypatch.setenv("PAIRS_HOLD", str(hold := tmp_path / "hold"))
    with Trial(tmp_path, hold, tokenizer) as trial:
        yield trial
