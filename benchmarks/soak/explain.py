"""Finds a course through the weights' versions on which a plain engine writes a reply, to its last token. No I/O.

A reply need not say where the weights changed, and never says whether it kept its KV, so courses are tried in turn.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol

from benchmarks.soak.fault import Fault
from benchmarks.soak.history import Version, Window
from benchmarks.soak.replies import Choice, Token
from benchmarks.soak.traffic import CALL_BEGIN, CALL_END

CROSSED, KEPT = "replies over two or more versions", "replies that kept their KV across an update"
_CALL = re.compile(re.escape(CALL_BEGIN) % r"(\w+)" + "(.*?)" + re.escape(CALL_END), re.DOTALL)
_MOST_COURSES = 1000
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # which the next token may mend


class Leg(NamedTuple):
    version: Version
    start: int  # the first token that it wrote
    keeps_kv: bool = False  # of the leg before


Ending = tuple[str | None, str | int | None]  # why, and what was matched
Steps = Generator[tuple[Token, Ending | None], None, None]


class Plain(Protocol):
    """What plain engines make of one choice of one request."""

    def whole(self, version: Version) -> Choice: ...

    def go_on(self, legs: list[Leg], ids: list[int]) -> Steps:
        """The last leg's tokens, after these of the earlier ones."""

    def spell(self, ids: list[int]) -> str: ...


def check_choice(choice: Choice, window: Window, plain: Plain) -> Iterator[str]:
    """Raises Fault. Gives the names of what it has proved."""
    is_whole = choice.finish not in (None, "abort")
    if choice.finish == "abort" and not window.may_abort:
        raise Fault("it was aborted, though nobody asked")
    if choice.scored_by or choice.prompt_rows[1:]:  # the first row has no logprob
        if not (scorers := [version for version in window.versions if version.label == choice.scored_by]):
            raise Fault(f"it says that {choice.scored_by} scored the prompt")
        _same("the prompt's rows", choice.prompt_rows, plain.whole(scorers[0]).prompt_rows)
    if not (choice.tokens if choice.has_tokens else choice.text or is_whole):
        _same("an empty reply", (is_whole, choice.text, choice.calls), (False, "", []))
        return
    legs, ids, ending = _course(choice, window, plain, is_whole)
    first = plain.whole(legs[0].version)
    if is_whole:
        finish = "stop" if choice.finish == "tool_calls" else choice.finish
        _same("the ending", (finish, choice.matched if choice.has_tokens or not ending else ending[1]), ending)
    if choice.has_tokens:
        _same("the prompt", (choice.prompt, len(choice.prompt_rows)), (first.prompt, len(first.prompt_rows)))
        if is_whole and len(legs) == 1:
            _same("the message", (choice.text, choice.calls, choice.finish), (first.text, first.calls, first.finish))
        else:  # no engine gives this text in one piece
            _check_message(choice, plain.spell(ids[:-1] if isinstance(choice.matched, int) else ids), is_whole)
    elif is_whole:
        _same("the usage", choice.usage, (len(first.prompt), len(ids)))

    yield "exact replies" if is_whole else "aborted prefixes" if choice.finish else "prefixes of broken streams"
    if choice.finish == "tool_calls":
        yield "replies with tool calls"
    if len(legs) > 1:
        yield CROSSED
    if is_whole and any(leg.keeps_kv for leg in legs):
        yield KEPT


def _course(choice: Choice, window: Window, plain: Plain, is_whole: bool) -> tuple[list[Leg], list[int], Ending | None]:
    """A leg mostly ends just where it stops agreeing, so those that end furthest before that are tried last."""
    labels, versions, order = _labels(choice), window.versions, count()
    queue: list[tuple[int, int, int, list[Leg], list[int]]] = [(0, 0, next(order), [Leg(v, 0)], []) for v in versions]
    nearest, courses = (-1, "no version that it names was served while it was open"), 0
    while queue and courses < _MOST_COURSES:
        doubt, _, _, legs, ids = heappop(queue)
        version, start, _ = legs[-1]
        if labels and labels[start] != version.label:
            continue
        courses += 1
        with closing(plain.go_on(legs, ids) if start else _steps(plain.whole(version))) as steps:
            for token, ending in steps:
                at = len(ids)
                verdict = _judge(choice, [*ids, token.id], token, ending, plain.spell, is_whole)
                if verdict is False or (labels and labels[at] != version.label):
                    ours = choice.tokens[at] if choice.has_tokens else repr(choice.text)
                    nearest = max(nearest, (at, f"token {at} is of {ours}, but {legs} gives {token} after {ids}"))
                    break
                ids = [*ids, token.id]
                if verdict:
                    return legs, ids, ending
        place = versions.index(version)
        for end in range(len(ids), start, -1):
            following = [Leg(version, end)] * legs[-1].keeps_kv  # it was retracted, or moved
            for last, later in enumerate(versions[place + 1 :], place + 2):
                following.append(Leg(later, end))
                following += [Leg(later, end, True)] * all(each.in_place for each in versions[place + 1 : last])
            for leg in following:
                heappush(queue, (doubt + len(ids) - end, -end, next(order), [*legs, leg], ids[:end]))
    raise Fault(nearest[1])


def _judge(
    choice: Choice,
    ids: list[int],
    token: Token,
    ending: Ending | None,
    spell: Callable[[list[int]], str],
    is_whole: bool,
) -> bool | None:
    """Whether the reply is `ids`, which end with this token. None if it may go on from them."""
    if choice.has_tokens:
        ours = choice.tokens[len(ids) - 1]
        if not choice.finish and ours.mask is None:  # chat sends its masks at the end
            token = token._replace(mask=None, mask_logprobs=None)
        is_all, agrees = len(ids) == len(choice.tokens), ours == token
    else:
        text = spell(ids)
        is_all = text == choice.text and bool(ending) if is_whole else text.startswith(choice.text.rstrip(_BROKEN))
        agrees = is_all or choice.text.startswith(text.rstrip(_BROKEN))
        if is_whole and choice.usage and (len(ids) == choice.usage[1]) != is_all:
            return False
    return agrees and (is_all or (False if ending else None))


def _steps(whole: Choice) -> Steps:
    ending = "stop" if whole.finish == "tool_calls" else whole.finish, whole.matched
    for number, token in enumerate(whole.tokens, 1):
        yield token, ending if number == len(whole.tokens) else None


def _labels(choice: Choice) -> list[str]:
    """The version of each token, if the reply says."""
    if choice.spans is None:
        return []
    starts, ends = [span.start for span in choice.spans], [span.end for span in choice.spans]
    _same("the spans' bounds", [*starts, len(choice.tokens)], [0, *ends])
    return [span.version for span in choice.spans for _ in range(span.start, span.end)]


def _check_message(choice: Choice, spelled: str, is_whole: bool) -> None:
    """The text and the calls must be what the tokens spell."""
    if isinstance(choice.matched, str):
        spelled = spelled.partition(choice.matched)[0]
    calls = [(call["name"], call["arguments"]) for call in choice.calls]
    if choice.finish == "tool_calls":
        _same("the list of calls", calls, _CALL.findall(spelled))
        _same("the text beside the calls", choice.text, _CALL.sub("", spelled).strip())
    elif calls:  # the last was cut short
        written = (CALL_END + "\n").join(CALL_BEGIN % name + arguments for name, arguments in calls)
        written, spelled = written.replace("\n", ""), spelled.replace("\n", "")
        _same("the text of the calls", written, spelled[: len(written)])
    else:
        _same("the text", choice.text, spelled if is_whole else spelled[: len(choice.text)])


def _same(what: str, ours: object, expected: object) -> None:
    if ours != expected:
        raise Fault(f"{what} is {ours!r}, but should be {expected!r}")
