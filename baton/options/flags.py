"""The command line. No refusal quotes a value that could be a key."""

import argparse
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from baton.options.option import Option, by_name, flag_of
from baton.options.variables import variable_of
from baton.usage import description_of, first_word
from engine.errors import LaunchError, suggestion
from engine.settings import SECRETS


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(message)


def read_flags(
    command: str, arguments: list[str], options: Sequence[Option], unlisted: Collection[str]
) -> dict[str, str]:
    """The text of each flag that was given, by its option's name."""
    sample = options[0].name
    parser = _Parser(
        prog=f"baton {command}",
        usage="%(prog)s [flags]",
        description=description_of(command),
        epilog=f"Every flag is also a key of the --config file and a variable: {sample}, {variable_of(sample)}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    for option in options:
        shape: dict[str, Any] = {"metavar": "|".join(map(str, option.choices)) or option.kind.__name__.upper()}
        help = option.help
        if option.kind is bool:  # takes a value too, so that a flag can turn off what a file turned on
            shape |= {"nargs": "?", "const": "true"}
        elif option.default not in (None, ""):
            help += f" Default: {option.default}."
        help = argparse.SUPPRESS if option.name in unlisted else help.replace("%", "%%")
        parser.add_argument(*map(flag_of, (option.name, *option.aliases)), help=help, **shape)
    parsed, unknown = parser.parse_known_args([_with_dashes(each) for each in arguments])
    if unknown and not unknown[0].startswith("--") and any(name in parsed for name in SECRETS):
        raise LaunchError("unexpected argument, not shown as it may be part of a key; a key has no spaces")
    if unknown and not unknown[0].startswith("-"):
        advice = "a model is given with --model-path" if "model_path" in by_name(options) else "see --help"
        raise LaunchError(f"unexpected argument {first_word(unknown[0])}; {advice}")
    if unknown:
        flag = first_word(unknown[0])
        hint = suggestion(flag.lstrip("-").replace("-", "_"), [*by_name(options), "config"])
        raise LaunchError(f"unknown flag {flag}; " + (f"did you mean {flag_of(hint)}?" if hint else "see --help"))
    return vars(parsed)


def _with_dashes(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
