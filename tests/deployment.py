"""What the deployment tests share."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCKER = ROOT / "docker"
KEYS = {"BATON_CLUSTER_KEY": "the-cluster-key-of-these-tests", "BATON_API_KEY": "the-api-key-of-these-tests"}


def lacking(what):
    """Skip, except in CI, where these tests must run."""
    (pytest.fail if os.environ.get("REQUIRE_DEPLOY_TESTS") else pytest.skip)(f"needs {what}")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60, check=False, **options)


def baton(*arguments, **options):
    return run(sys.executable, "-P", "-m", "baton", *arguments, **options)


def parse_settings(command, flags, environment):
    """As `baton COMMAND` would."""
    return import_module(f"baton.cli.{command}").parse(flags, environment)
