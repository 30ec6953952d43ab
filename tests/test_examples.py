"""The programs in examples/, run as their users run them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
CLIENTS = {"reconnect"}  # they need routers, so tests/server runs them
EXPECTED = {
    "agent": r'count_stock\(\{"fruit": "apples"\}\) -> 1287\n.*1,?287',
    "evaluate": r"written: 4 of 4\nlikeliest: 4 of 4\n",
    "batch_job": r"review-0 positive\nreview-1 negative\nreview-2 positive\n",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - CLIENTS))
def test_an_example_does_its_job(name, tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], cwd=tmp_path, text=True, timeout=280)
    assert re.match(EXPECTED[name], output), output
