"""The command line, through click. No refusal quotes a value that could be a key."""

import re
import sys
from typing import Any

import click

from baton.options.option import NEVER_EMPTY, Option, variable_of
from baton.usage import description_of, first_word
from engine.errors import LaunchError, suggestion
from engine.settings import SECRETS, flag_of


class Flag(click.Option):
    """Takes text from the command line, or else from the variables in the context's `obj`."""

    variable = ""  # the one that gave its value

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        for variable in self.envvar or ():
            if (text := ctx.obj.get(variable)) or (text is not None and self.name in NEVER_EMPTY):
                self.variable = variable
                return text
        return None


def flag_for(option: Option, hidden: bool) -> Flag:
    names, help = (option.name, *option.aliases), option.help
    shape: dict[str, Any] = {
        "metavar": "|".join(option.choices) or option.kind.__name__.upper() + ",..." * option.is_list
    }
    if option.kind is bool:  # takes a value too, so that a flag can turn off what a file turned on
        shape = {"metavar": "[BOOL]", "is_flag": False, "flag_value": "true"}
    elif option.default not in (None, ""):
        help += f" Default: {option.default}."
    return Flag(
        [option.name, *map(flag_of, names)], envvar=[*map(variable_of, names)], help=help, hidden=hidden, **shape
    )


class ForeignFlag(Flag):
    """Another server's. It has no variable, no line in --help, and perhaps no value."""

    def __init__(self, name: str) -> None:
        super().__init__([name, flag_of(name)], hidden=True, is_flag=False, flag_value="true")


def read_flags(command: str, arguments: list[str], flags: list[Any], epilog: str = "", **more: Any) -> click.Context:
    names = {name: each for each in flags for name in each.opts}
    for word, value in zip(arguments, [*arguments[1:], "--"], strict=False):  # click would take a flag for a value
        flag = names.get(word := word.replace("_", "-"))
        if flag and flag.flag_value != "true" and re.match(r"-[-a-z][^\s=]*(=|$)", value):
            raise LaunchError(f"{word}: expected one argument")  # as in `--config $UNSET --api-key=KEY`
    try:
        context = click.Command(command, params=flags, help=description_of(command), epilog=epilog).make_context(
            f"baton {command}",
            ["--help" if each == "-h" else each for each in arguments],  # or click would find it inside `-threads`
            token_normalize_func=lambda flag: flag.replace("_", "-"),
            ignore_unknown_options=True,
            allow_extra_args=True,
            max_content_width=120,
            **more,
        )
    except click.exceptions.Exit:
        sys.exit()
    except click.BadOptionUsage as error:
        raise LaunchError(f"{error.option_name} takes no value") from None
    if context.args:
        own = [name for name, flag in names.items() if not isinstance(flag, ForeignFlag)]
        raise LaunchError(_complaint(first_word(context.args[0]), context.params, own))
    return context


def _complaint(word: str, texts: dict[str, str | None], flags: list[str]) -> str:
    if not word.startswith("--") and any(texts.get(name) is not None for name in SECRETS):
        return "unexpected argument, not shown as it may be part of a key; a key has no spaces"
    if not word.startswith("-"):
        advice = "a model is given with --model-path" if "model_path" in texts else "see --help"
        return f"unexpected argument {word}; {advice}"
    hint = suggestion(word.lstrip("-").replace("_", "-"), [each.lstrip("-") for each in flags])
    return f"unknown flag {word}; " + (f"did you mean --{hint}?" if hint else "see --help")
