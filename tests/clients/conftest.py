"""Other people's clients, at their defaults, against a real model. Tests import them, since each takes seconds."""

import asyncio
import json

import pytest

from engine.weights.files import model_folder
from tests.fleet import Fleet

AGENT_MODEL = "ibm-granite/granite-4.0-350m"
OFFLINE = {  # no traces, telemetry or price lists
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@pytest.fixture(scope="session")
def agent_fleet(tmp_path_factory):
    """The clients send no seed or temperature, so the model's own default is made greedy."""
    folder = tmp_path_factory.mktemp("agent")
    for path in model_folder(AGENT_MODEL).iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))
    with Fleet(folder, "--served-model-name", "granite", "--prefill-workers", 0, "--context-length", 2048) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def clients_know_only_our_server(agent_fleet, monkeypatch):
    ours = {"OPENAI_BASE_URL": f"{agent_fleet.url}/v1", "ANTHROPIC_BASE_URL": agent_fleet.url}
    ours |= {"OPENAI_API_BASE": ours["OPENAI_BASE_URL"], "OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    for name, value in (OFFLINE | ours).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def loop():
    """One for all, since some clients keep their connections in a global."""
    with asyncio.Runner() as runner:
        yield runner
