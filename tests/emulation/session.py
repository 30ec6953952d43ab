"""`python -m tests.emulation.session LIBRARY TIER PYTEST_ARGUMENTS` runs tests on another build of the kernels.

Only this process uses that build, so it suits tests that start no worker.
"""

import sys
from pathlib import Path

import pytest

from engine.device.cpu import build
from engine.device.cpu.library import available_tiers

if __name__ == "__main__":
    library, fastest, *arguments = sys.argv[1:]
    build.LIBRARY = Path(library)
    assert available_tiers()[0] == fastest, f"the tests would run on {available_tiers()}"
    # tests/conftest.py imports transformers, which would take a minute under QEMU.
    sys.exit(pytest.main(["--quiet", "--confcutdir=tests/engine", "-p", "no:cacheprovider", *arguments]))
