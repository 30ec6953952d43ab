"""Every --help has an example, which its command accepts outside a checkout."""

import contextlib
import pkgutil
import re
import shlex

import pytest

from baton import cli
from baton.launch.network import checked_endpoint

ENDPOINTS = {"router": "worker_endpoint", "worker": "router"}


def test_every_command_is_listed():
    names = [each.name for each in pkgutil.iter_modules(cli.__path__)]
    assert {name.replace("_", "-") for name in names if hasattr(cli.module_of(name), "run")} == cli.COMMANDS.keys()


@pytest.mark.parametrize("command", ["", *cli.COMMANDS])
def test_the_examples_in_a_help_are_accepted(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with contextlib.suppress(SystemExit):
        cli.module_of(command).parse(["--help"]) if command else cli.main(["--help"])
    examples = re.findall(r"^ *example:\n +baton (.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples
    for name, *arguments in map(shlex.split, examples):
        assert name == (command or "serve")
        parsed = cli.module_of(name).parse(arguments)
        if name in ENDPOINTS:
            checked_endpoint(parsed.fleet, ENDPOINTS[name])
