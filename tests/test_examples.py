"""The programs in examples/, run as their users run them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
CLIENTS = {"reconnect"}  # they need routers, so tests/server runs them
OWN_TESTS = {"demo", "grpo"}
EXPECTED = {
    "agent": r'count_stock\(\{"fruit": "apples"\}\) -> 1287\n.*1,?287',
    "evaluate": r"written: 4 of 4\nlikeliest: 4 of 4\n",
    "batch_job": r"review-0 positive\nreview-1 negative\nreview-2 positive\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - CLIENTS - OWN_TESTS))
def test_an_example_does_its_job(name, tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, text=True, timeout=280)
    assert re.match(EXPECTED[name], output), output


@pytest.mark.slow
def test_the_demo_loses_a_worker_and_a_router_within_one_reply(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "of-another-fleet")
    command = [sys.executable, "-m", "examples.demo"]
    output = subprocess.check_output(command, cwd=EXAMPLES.parent, text=True, timeout=280)
    assert re.search(
        r"\w.*\[kill -9 \d+: the worker.*\w.*\[kill -9 \d+: the router.*\nAll 240 tokens", output, re.DOTALL
    )


@pytest.mark.slow
def test_the_training_example_leaves_its_figures_and_its_plot(tiny, tmp_path):
    """A random model learns nothing, so this shows only that the program runs. docs/trl.md has a real run."""
    command = [sys.executable, EXAMPLES / "grpo.py", "--model", tiny, "--steps", "1", "--out", tmp_path]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=280)
    results = json.loads((tmp_path / "results.json").read_text())
    assert f"rollouts: {results['rollouts']}" in output and 0 < results["steps"][0]["gap"] < 0.03
    assert (tmp_path / "reward.png").read_bytes().startswith(b"\x89PNG")
