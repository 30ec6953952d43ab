"""The `baton` command. Each subcommand is a module, imported only to run, with `parse` and `run` for its arguments."""

import sys
from importlib import import_module
from types import ModuleType

from baton.usage import COMMANDS, first_word, usage
from engine.errors import LaunchError


def main(arguments: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help", "help"):
            print(usage())
        elif name == "--version":
            print("baton", import_module("importlib.metadata").version("baton-serve"))
        elif name in COMMANDS:
            module_of(name).run(rest)
        else:
            problem = "the command must come before" if name.startswith("-") else "unknown command"
            raise LaunchError(f"{problem} {first_word(name)}; the commands are {', '.join(COMMANDS)}")
    except LaunchError as error:
        print(f"baton: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def module_of(command: str) -> ModuleType:
    return import_module(f"{__name__}.{command.replace('-', '_')}")
