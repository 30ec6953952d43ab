"""Writes a regular expression that the whole reply must match as EBNF."""

from engine.grammar.automaton import MOST_STATES, Search, intersection
from engine.grammar.ebnf import Rules, one_of
from engine.grammar.errors import GrammarError
from engine.grammar.regex import Anchor, Character, Either, Lookahead, Node, Repeat, Sequence, read

# Each state adds to the compile, so a larger pattern keeps its counts. Not so with nested repeats: as rules they can be
# ambiguous, and take a good part of a second for a mask that takes the automaton microseconds.
_MOST_STATES = 128
# xgrammar unrolls counts up to this. Above it a wide class takes 10 ms a mask, which a longer compile avoids.
_LONGEST_UNROLLED = 128
_MOST_STATES_FOR_LONG_COUNTS = 512


def regex_to_ebnf(pattern: str) -> str:
    rules = Rules()
    try:
        tree = read(pattern)
        root = rules.add([[_rule(rules, tree, True, True)]])
    except GrammarError as error:
        raise GrammarError(f"the pattern {error}") from None
    nested = _nests_repeats(tree, False)
    most_states = _MOST_STATES_FOR_LONG_COUNTS if _longest_count(tree) > _LONGEST_UNROLLED else _MOST_STATES
    try:
        whole = Search(Sequence((Anchor(True), tree, Anchor(False))))
        automaton = intersection([whole], most_states=MOST_STATES if nested else most_states)
    except GrammarError as error:
        if nested:
            raise GrammarError(f"the pattern has a repeat inside a repeat, and {error}") from None
    else:
        rules = Rules()
        root = automaton.write(rules, lambda ranges: [one_of(ranges)], [])
    if text := rules.text(root):
        return text
    raise GrammarError("the pattern matches nothing")


def _nests_repeats(node: Node, repeated: bool) -> bool:
    match node:
        case Sequence(parts) | Either(parts):
            return any(_nests_repeats(part, repeated) for part in parts)
        case Repeat(part, least, most):
            return (repeated and least != most) or _nests_repeats(part, repeated or most is None or most > 1)
    return False


def _longest_count(node: Node) -> int:
    match node:
        case Sequence(parts) | Either(parts):
            return max(map(_longest_count, parts), default=0)
        case Repeat(part, least, most):
            return max(most or least, _longest_count(part))
    return 0


def _rule(rules: Rules, node: Node, first: bool, last: bool) -> str:
    match node:
        case Character(ranges):
            return one_of(ranges) if ranges else rules.add()
        case Sequence((only,)):
            return _rule(rules, only, first, last)
        case Sequence(parts):
            end = len(parts) - 1
            return rules.add(
                [[_rule(rules, each, first and at == 0, last and at == end) for at, each in enumerate(parts)]]
            )
        case Either(parts):
            return rules.add([[_rule(rules, each, first, last)] for each in parts])
        case Repeat(Sequence((Character(ranges),)), 0 | 1 as least, None) if ranges:
            return f"{one_of(ranges) * least} {one_of(ranges)}*"  # as a loop within one rule, masks are precomputed
        case Repeat(part, least, most):
            return rules.repeat([_rule(rules, part, False, False)], least, most)
        case Anchor(at_start) if first if at_start else last:
            return '""'
    raise GrammarError("has a lookahead" if isinstance(node, Lookahead) else "has an anchor that is not at its edge")
