import pytest

from baton import LLM
from tests.fleet import Fleet


@pytest.fixture(scope="session")
def llm(tiny):
    """Its queue is far shorter than the tests' lists of prompts."""
    with LLM(tiny, max_queued_requests=8, max_queued_tokens=600, context_length=256, threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def http(tiny):
    with Fleet(tiny, "--prefill-workers", 0, "--threads", 1) as fleet:
        yield fleet
