"""Writes grammars in llguidance's Lark, and asks llguidance what a terminal matches.

A terminal is a regular expression, in which `&` intersects and `~` negates. Unlike a rule's, its name has capitals.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher

from engine.grammar.errors import GrammarError
from engine.grammar.libraries import BYTES, complaint, llguidance_matcher

Alternative = list[str]  # a sequence of names, each perhaps with {counts}

ANY_TEXT, NOTHING = "/(?s:.*)/", r"/[^\s\S]/"
literal = json.dumps


def counts(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


@lru_cache(1024)
def _automaton(terminal: str) -> LLMatcher:
    return llguidance_matcher(BYTES.llguidance, f"start: T\nT: {terminal}")


def _allows_any(terminal: str, beginnings: list[list[int]]) -> bool:
    """A lexer that has passed a limit refuses everything, and only a mask reports it. So a new one decides."""
    for _ in range(2):
        automaton = _automaton(terminal)
        if any(automaton.validate_tokens(each) == len(each) for each in beginnings):
            return True
        (probe := automaton.deep_copy()).compute_bitmask()
        if "lexer error" not in probe.get_error():
            return False
        _automaton.cache_clear()
    raise GrammarError(f"is too ambiguous: {complaint(probe.get_error())}")


def accepts(terminal: str, text: str) -> bool:
    return _allows_any(terminal, [[*text.encode(), 256]])


@lru_cache(4096)
def is_empty(terminal: str) -> bool:
    return not _allows_any(terminal, [[token] for token in range(257)])


class Lark:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self.drafts: dict[str, list[Alternative]] = {}  # rules that may refer to each other, or match nothing
        self.shared: dict[object, str] = {}  # rules that later schemas can use: a grammar has only 65,000 symbols

    def define(self, body: str, prefix: str = "T") -> str:
        if (body, prefix) not in self._names:
            self._names[body, prefix] = f"{prefix}{len(self.lines)}"
            self.lines.append(f"{self._names[body, prefix]}: {body}")
        return self._names[body, prefix]

    def draft(self, alternatives: Iterable[Alternative] = ()) -> str:
        body = list(alternatives)
        self.drafts[name := f"d{len(self.lines)}_{len(self.drafts)}"] = body
        return name

    def commit(self) -> set[str]:
        """Gives the drafts that can finish. No other is written, so that a reply meets no dead end."""
        drafts, self.drafts = self.drafts, {}
        options = [(name, each) for name, body in drafts.items() for each in body]
        needs = [(name, each, drafts.keys() & {it.partition("{")[0] for it in each}) for name, each in options]
        waiting = defaultdict(list)
        for need in needs:
            for name in need[2]:
                waiting[name].append(need)
        bodies, ready = defaultdict(list), [need for need in needs if not need[2]]
        for name, alternative, _ in ready:
            bodies[name].append(" ".join(alternative) or '""')
            for need in waiting.pop(name, ()):
                need[2].remove(name)
                ready += [need] * (not need[2])
        self.lines += [f"{name}: {' | '.join(body)}" for name, body in bodies.items()]
        return set(bodies)
