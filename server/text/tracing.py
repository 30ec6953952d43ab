"""Finds out what of a result is a template's own text, for any operation: by doing it again with stand-ins."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from jinja2.runtime import LoopContext

from server.text.authored import Authored, Spellings, is_own, joined, own

# No edit looks for characters of private use, and no escaping changes digits.
_ALPHABETS = "".join(map(chr, range(0xF0000, 0xF000A))), "0123456789"
_INDEX_DIGITS = 7

Operation = Callable[..., Any]


class _StandIns:
    """Names for texts. They are new for each operation, so no client can know them."""

    def __init__(self, alphabet: str) -> None:
        self._spelled = str.maketrans("0123456789", alphabet)
        self._prefix = f"^{secrets.randbelow(10**30):030}".translate(self._spelled)
        self._texts: dict[str, str] = {}
        self._tokens: dict[str, str] = {}

    def name(self, text: str) -> str:
        index = f"{len(self._texts):0{_INDEX_DIGITS}}".translate(self._spelled)
        self._texts[index] = text
        return self._prefix + index

    def of_token(self, token: str) -> str:
        """Each token has one name, so that an operation that looks for it finds it."""
        if token not in self._tokens:
            self._tokens[token] = self.name(own(token))
        return self._tokens[token]

    def restored(self, rest: Callable[[str], str], text: str) -> str:
        first, *others = text.split(self._prefix)
        pairs = ((self._texts[each[:_INDEX_DIGITS]], rest(each[_INDEX_DIGITS:])) for each in others)
        return joined([rest(first), *(part for pair in pairs for part in pair)])


def traced(tokens: Spellings, operation: Operation, arguments: list[Any], options: dict[str, Any]) -> Any:
    """What `operation` gives, with marks on the `tokens` in it that are the template's."""
    arguments = list(map(_reusable, arguments))
    result = operation(*arguments, **options)
    texts = result if type(result) in (list, tuple) else [result]
    if not texts or not all(isinstance(each, str) for each in texts):
        return result
    operands = [*arguments, *options.values()]
    inputs = list(_texts_in(operands))
    if not any(isinstance(each, Authored) for each in inputs) or {*map(id, inputs)}.issuperset(map(id, texts)):
        return result
    if all(map(is_own, inputs)):
        return _mapped(own, result)
    only_edits_a_client = type(operands[0]) is str and not any(map(tokens.has_own, inputs))
    if only_edits_a_client or not any(map(tokens.pattern.search, texts)):
        return result

    def again(operands: list[Any]) -> Any:
        return operation(*operands[: len(arguments)], **dict(zip(options, operands[len(arguments) :], strict=True)))

    for attempt in _attempts(tokens, again, operands):
        with suppress(LookupError, ValueError, TypeError):  # it needs the real text, or has changed a stand-in
            if (marked := attempt()) == result:
                return marked
    raise ValueError("it rewrites its own tokens together with a message, so that they cannot be told apart")


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


def _attempts(tokens: Spellings, again: Operation, operands: list[Any]) -> Iterator[Callable[[], Any]]:
    for alphabet in _ALPHABETS:
        yield partial(_hiding_clients, _StandIns(alphabet), again, operands)
        for hiding in (_hiding_tokens, _hiding_all_but_the_sought):
            yield partial(hiding, _StandIns(alphabet), tokens, again, operands)


def _hiding_clients(stand_ins: _StandIns, again: Operation, operands: list[Any]) -> Any:
    """Right for an operation that only moves a client's texts about, as `format` and `join` do."""
    hidden = _mapped(lambda text: text if is_own(text) else own(stand_ins.name(text)), operands)
    return _mapped(partial(stand_ins.restored, own), again(hidden)) if all(map(is_own, _texts_in(hidden))) else None


def _hiding_tokens(stand_ins: _StandIns, tokens: Spellings, again: Operation, operands: list[Any]) -> Any:
    """Right for one that edits text, and leaves the template's tokens in it whole."""
    hidden = _mapped(partial(tokens.with_own_renamed, stand_ins.of_token), operands)
    return _mapped(partial(stand_ins.restored, str), again(hidden))


def _hiding_all_but_the_sought(stand_ins: _StandIns, tokens: Spellings, again: Operation, operands: list[Any]) -> Any:
    """Right for one that looks for its second operand in its first, as `split` does, and finds a client's token."""
    text, sought, *rest = operands
    kept = set(tokens.all_own(text)).intersection(tokens.all_own(sought))
    hide = partial(tokens.with_own_renamed, lambda token: token if token in kept else stand_ins.of_token(token))
    result = again([_mapped(hide, text), sought, *_mapped(hide, rest)])
    if any(token in each for each in _texts_in(result) for token in kept):  # it could be either side's
        return None
    return _mapped(partial(stand_ins.restored, str), result)


def _texts_in(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
        elif not (value is None or isinstance(value, int | float)):
            yield "?"  # a namespace, say, whose text could be anybody's


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    if type(value) in (str, Authored):
        return change(value)
    if type(value) is dict:
        return {_mapped(change, key): _mapped(change, each) for key, each in value.items()}
    return type(value)(_mapped(change, each) for each in value) if type(value) in (list, tuple) else value
