"""Deterministic automata over characters: the form in which a string's constraints can be intersected."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from engine.grammar.characters import ANY, Ranges, holds, union
from engine.grammar.ebnf import Alternative, Rules
from engine.grammar.errors import GrammarError
from engine.grammar.regex import Anchor, Character, Either, Lookahead, Node, Repeat, Sequence

MOST_STATES = 4096

S = TypeVar("S", bound=Hashable)


@dataclass
class Automaton:
    """State 0 is the start."""

    moves: list[dict[int, Ranges]]  # for each state, the characters that lead to each other state
    accepting: list[bool]

    def accepts(self, text: str) -> bool:
        state: int | None = 0
        for code in map(ord, text):
            if state is not None:
                state = next((to for to, ranges in self.moves[state].items() if holds(ranges, code)), None)
        return state is not None and self.accepting[state]

    def write(self, rules: Rules, spellings: Callable[[Ranges], list[str]], ending: Alternative) -> str:
        """Adds a rule for each state, and gives the first."""
        names = [rules.add([ending] if accepting else []) for accepting in self.accepting]
        for name, moves in zip(names, self.moves, strict=True):
            rules.extend(name, [[each, names[to]] for to, ranges in moves.items() for each in spellings(ranges)])
        return names[0]


def explore(
    start: S,
    steps: Callable[[S], Iterable[tuple[int, int, S]]],
    accepts: Callable[[S], bool],
    most_states: int = MOST_STATES,
) -> Automaton:
    """`steps` gives a state's moves as (lowest character, highest, next state)."""
    states, numbers, moves = [start], {start: 0}, []
    for state in states:
        ranges = defaultdict(list)
        for low, high, following in steps(state):
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            ranges[numbers[following]].append((low, high))
        if len(states) > most_states:
            raise GrammarError(f"needs more than the limit of {most_states} states")
        moves.append({to: union(each) for to, each in ranges.items()})
    return Automaton(moves, list(map(accepts, states)))


class Search:
    """Follows every way in which a pattern may match some part of a text. Its state is a set of places."""

    _FOUND = frozenset({0})  # a match is complete, whatever follows

    def __init__(self, pattern: Node, wanted: bool = True) -> None:
        self.wanted = wanted
        self._edges: list[list[tuple[Character | Anchor | None, int]]] = [[(Character(ANY), 0)]]
        self._roles: dict[int, list[tuple[int, int]]] = defaultdict(list)  # a place's repeats, and its offset in each
        entry = self._build(pattern, 0)
        if not (isinstance(pattern, Sequence) and pattern.parts[:1] == (Anchor(True),)):
            entry = self._place([(None, entry), (Character(ANY), len(self._edges))])
        self.start = self._closure([entry], at_start=True)

    def edges(self, state: frozenset[int]) -> list[tuple[Ranges, int]]:
        return [(on.ranges, to) for place in state for on, to in self._edges[place] if isinstance(on, Character)]

    def after(self, edges: list[tuple[Ranges, int]], code: int) -> frozenset[int]:
        return self._closure([to for ranges, to in edges if holds(ranges, code)])

    def hopeless(self, state: frozenset[int]) -> bool:
        return not state if self.wanted else state == self._FOUND

    def satisfied(self, state: frozenset[int], empty: bool) -> bool:
        return (self._closure(state, at_start=empty, at_end=True) == self._FOUND) == self.wanted

    def _closure(self, places: Iterable[int], at_start: bool = False, at_end: bool = False) -> frozenset[int]:
        reached = set(places)
        pending = list(reached)
        while pending:
            for on, to in self._edges[pending.pop()]:
                free = on is None or (isinstance(on, Anchor) and (at_start if on.at_start else at_end))
                if free and to not in reached:
                    reached.add(to)
                    pending.append(to)
        if 0 in reached:
            return self._FOUND
        return self._strongest(place for place in reached if any(on for on, _ in self._edges[place]))

    def _strongest(self, places: Iterable[int]) -> frozenset[int]:
        """Of one place in several optional rounds of a repeat, that with the most rounds left matches all the rest do.

        Without this, the states of `(a+ ?){1,100}` would grow with the square of its count.
        """
        kept = []
        taken: set[tuple[int, int]] = set()
        for place in sorted(places, reverse=True):  # the last rounds were built first
            roles = self._roles.get(place, ())
            if taken.isdisjoint(roles):
                kept.append(place)
            taken.update(roles)
        return frozenset(kept)

    def _place(self, edges: list[tuple[Character | Anchor | None, int]]) -> int:
        if len(self._edges) > 8 * MOST_STATES:
            raise GrammarError(f"needs more than the limit of {MOST_STATES} states")
        self._edges.append(edges)
        return len(self._edges) - 1

    def _build(self, node: Node, then: int) -> int:
        """The place from which `node` leads to `then`."""
        match node:
            case Character() | Anchor():
                return self._place([(node, then)])
            case Sequence(parts):
                for part in reversed(parts):
                    then = self._build(part, then)
                return then
            case Either(parts):
                return self._place([(None, self._build(part, then)) for part in parts])
            case Repeat(part, least, most):
                entry = last = self._place([(None, then)])
                if most is None:
                    self._edges[entry].append((None, self._build(part, entry)))
                for _ in range((most or least) - least):
                    first = len(self._edges)
                    entry = self._place([(None, then), (None, self._build(part, entry))])
                    for place in range(first, entry):
                        self._roles[place].append((last, place - first))
                for _ in range(least):
                    entry = self._build(part, entry)
                return entry
        raise GrammarError("has a lookahead that does not directly follow its opening ^")


def searches(pattern: Sequence) -> list[Search]:
    """Lookaheads at the very start, as in zod's email pattern, are further patterns that the text must (not) match."""
    parts, found = list(pattern.parts), []
    while parts[:1] == [Anchor(True)] and parts[1:] and isinstance(ahead := parts[1], Lookahead):
        found.append(Search(Sequence((Anchor(True), ahead.part)), ahead.wanted))
        del parts[1]
    return [*found, Search(Sequence(tuple(parts)))]


def intersection(
    patterns: list[Search], shortest: int = 0, longest: int | None = None, most_states: int = MOST_STATES
) -> Automaton:
    """The texts that satisfy all patterns and have a length within the limits."""
    State = tuple[int, tuple[frozenset[int], ...]]
    counted = max(shortest, 1) if longest is None else longest  # past this, the length no longer matters

    def steps(state: State) -> Iterable[tuple[int, int, State]]:
        length, places = state
        if length == longest:
            return
        edges = [search.edges(each) for search, each in zip(patterns, places, strict=True)]
        every = [ANY, *(ranges for each in edges for ranges, _ in each)]
        cuts = sorted({cut for ranges in every for low, high in ranges for cut in (low, high + 1)})
        for low, end in pairwise(cuts):
            after = tuple(search.after(each, low) for search, each in zip(patterns, edges, strict=True))
            if holds(ANY, low) and not any(map(Search.hopeless, patterns, after)):
                yield low, end - 1, (min(length + 1, counted), after)

    def accepts(state: State) -> bool:
        length, places = state
        pairs = zip(patterns, places, strict=True)
        return length >= shortest and all(search.satisfied(each, length == 0) for search, each in pairs)

    return explore((0, tuple(search.start for search in patterns)), steps, accepts, most_states)
