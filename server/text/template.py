"""Chat templates: Jinja in a sandbox, with the helpers that Hugging Face templates count on."""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from engine.errors import LaunchError, RequestError
from engine.families.config import read_optional_json
from engine.weights.files import TEMPLATE_FILES
from server.files import read_text
from server.text.authored import Spellings, is_own, joined, own
from server.text.sandbox import Sandbox
from server.text.tokenizer import Tokenizer

_END_MARK = "BatonEndOfFinalMessage"
# A client only picks one of these, and some templates build a token from it: '<|' + role + '|>'.
_ROLES = {role: own(role) for role in ("system", "developer", "user", "assistant", "tool")}


class ChatTemplate:
    """What it renders is marked with who wrote it: see `server.text.authored`."""

    def __init__(
        self,
        source: str,
        origin: str,
        named_tokens: dict[str, str],
        for_tools: str | None = None,
        added_tokens: Iterable[str] = (),
    ) -> None:
        """`for_tools` is a second source, which some models use whenever there are tools."""
        self.source, self.added_tokens = source, frozenset(added_tokens)
        self._variables = {"tools": None, "documents": None} | {name: own(text) for name, text in named_tokens.items()}
        self.sources = source, for_tools or source
        self._sandbox = environment = Sandbox(
            Spellings(self.added_tokens),
            {"tojson": _to_json, "random": lambda items: items[0]},  # a prompt depends only on its request
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
        )
        environment.globals["raise_exception"] = _raise
        del environment.globals["lipsum"]  # random too
        try:
            self._templates = {each: environment.load(each) for each in dict.fromkeys(self.sources)}
        except jinja2.TemplateSyntaxError as error:
            raise LaunchError(f"chat template {origin}, line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):  # Python's own limits, on the code that Jinja writes
            raise LaunchError(f"chat template {origin} is nested too deeply") from None

    def render(self, messages: list[dict[str, Any]], add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        source = self.sources[bool(variables.get("tools"))]
        knows_developer = "'developer'" in source or '"developer"' in source
        roles = _ROLES if knows_developer else _ROLES | {"developer": _ROLES["system"]}
        messages = [_with_thinking(each) | {"role": roles.get(each["role"], each["role"])} for each in messages]
        variables = variables | {"strftime_now": partial(_strftime, _moment(variables.get("strftime_now")))}
        try:
            variables = self._variables | {"add_generation_prompt": add_generation_prompt} | variables
            return self._sandbox.render(self._templates[source], variables | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way on a conversation it dislikes
            raise RequestError("messages", f"were refused by the chat template: {error}") from None

    def render_unfinished(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """The conversation up to the end of its last message's text, for the model to go on from there."""
        marked = messages[-1] | {"content": _continued(messages[-1]["content"])}
        text = self.render([*messages[:-1], marked], False, variables)
        if (end := text.rfind(_END_MARK)) < 0:
            raise RequestError("continue_final_message", "needs a last message that the chat template writes out")
        is_trimmed = not text.startswith(" ", end + len(_END_MARK))  # then it would have trimmed the message's end too
        return text[: len(text[:end].rstrip()) if is_trimmed else end]


def _moment(given: Any) -> datetime:
    """A request may fix the clock, to get an earlier day's prompt. Otherwise it is UTC, so that routers agree."""
    try:
        return datetime.now(UTC) if given is None else datetime.fromisoformat(given)
    except (TypeError, ValueError):
        raise RequestError("chat_template_kwargs.strftime_now", "must be like 2025-01-31 or 2025-01-31T09:30") from None


def _strftime(moment: datetime, format: str) -> str:
    text = moment.strftime(format)
    return own(text) if is_own(format) else text


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """transformers gives templates the reasoning under both names."""
    return {"thinking": message["reasoning_content"]} | message if "reasoning_content" in message else message


def _continued(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return joined((content, _END_MARK, " "))
    return [*content[:-1], *(part | {"text": _continued(part["text"])} for part in content[-1:])]


def load_template(folder: Path, tokenizer: Tokenizer, override: str | None, fallback: str = "") -> ChatTemplate | None:
    """The template in `override` if given, else the model's own, else the source in `fallback`, if any."""
    if override:
        named = _in_file(override)
    else:
        files = {name: read_text(folder / file) for file, name in TEMPLATE_FILES.items() if (folder / file).is_file()}
        named = files if "default" in files else _in_configs(folder, tokenizer) | files
    if not (default := named.get("default") or named.get("tool_use") or fallback):
        return None
    origin = override or f"of {folder}"
    return ChatTemplate(default, origin, tokenizer.named_tokens, named.get("tool_use"), tokenizer.added_tokens)


def _in_file(name: str) -> dict[str, str]:
    """Any text is a template, so a wrong kind of file would go into every prompt unnoticed."""
    named = {"default": (text := read_text(Path(name)))}
    with suppress(ValueError, RecursionError):  # a tokenizer_config.json, or the string from one
        found = json.loads(text)
        named = _by_name(found.get("chat_template") if isinstance(found, dict) else found)
    source = named.get("default") or named.get("tool_use")
    if not (source and "messages" in source and "{{" in source):
        raise LaunchError(f"--chat-template {name} is not a Jinja template that uses `messages`")
    if source.lstrip().startswith("```"):
        raise LaunchError(f"--chat-template {name} is in a Markdown code fence; delete the lines of ```")
    if source == text and _has_escaped_breaks(text):
        raise LaunchError(f"--chat-template {name} has \\n for its line breaks; give the JSON file that it came from")
    return named


def _has_escaped_breaks(source: str) -> bool:
    """Within a tag they are in their place. Only the lexer knows where one ends, since its strings may hold braces."""
    with suppress(jinja2.TemplateSyntaxError):  # loading it will say where
        tokens = jinja2.Environment().lex(source)
        return "\n" not in source.strip() and any(kind == "data" and "\\n" in text for _, kind, text in tokens)
    return False


def _in_configs(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Templates by name, from where they were kept before they had files of their own."""
    found = tokenizer.config.get("chat_template")
    return _by_name(found or read_optional_json(folder / "chat_template.json").get("chat_template"))


def _by_name(found: Any) -> dict[str, str]:
    if isinstance(found, list):
        found = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if isinstance(source, str)}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only has to render its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which models never saw in training.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
