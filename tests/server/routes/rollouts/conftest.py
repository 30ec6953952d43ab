"""Two fleets on one tiny model, as unlike as they can be. Their replies must be the same. A third has experts."""

import pytest

from tests.checkpoints import tiny_family, tiny_model
from tests.fleet import Fleet
from tests.served import ALL_REMOTE
from tests.server.routes.rollouts.experts import FAMILY, LONG


@pytest.fixture(scope="session")
def long_tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def disaggregated(long_tiny):
    """Its streams are cumulative."""
    with Fleet(long_tiny, *ALL_REMOTE, "--chunked-prefill-size", 24, "--max-total-tokens", 8192) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def drafting(long_tiny):
    """Colocated and incremental. The model drafts for itself, so bursts have five tokens."""
    drafter = ("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", long_tiny)
    flags = ("--prefill-workers", 0, "--incremental-streaming-output", "--max-mask-bytes", 100_000)
    with Fleet(long_tiny, *drafter, "--speculative-num-steps", 4, "--max-total-tokens", 8192, *flags) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return tiny_family(tmp_path_factory.mktemp("experts"), FAMILY, **LONG)


@pytest.fixture(scope="session")
def routing(mixture):
    """Disaggregated and incremental."""
    flags = ("--incremental-streaming-output", "--max-total-tokens", 66000, "--enable-return-routed-experts")
    with Fleet(mixture, *ALL_REMOTE, "--chunked-prefill-size", 24, *flags) as fleet:
        yield fleet
