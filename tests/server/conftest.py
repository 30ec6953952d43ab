from collections.abc import Iterator

import openai
import pytest

from tests.fleet import REPLY_SECONDS, SMALL_MODEL, Fleet


@pytest.fixture(scope="session")
def fleet() -> Iterator[Fleet]:
    """A prefill and a decode worker, with a pool far smaller than the model's context."""
    flags = ("--max-total-tokens", 4096, "--local-prefill-tokens", 0, "--max-queued-requests", 8)
    with Fleet(SMALL_MODEL, *flags) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def client(fleet: Fleet) -> Iterator[openai.OpenAI]:
    with openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="none", max_retries=0, timeout=REPLY_SECONDS) as client:
        yield client
