"""Alternating rounds, and the Markdown tables that report them."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import TypeVar

Side = TypeVar("Side")
Figures = TypeVar("Figures")


def take_turns(
    sides: Iterable[Side], measure: Callable[[Side, int], Figures], rounds: int, warm_up: bool = False
) -> dict[Side, list[Figures]]:
    """Each side goes first in turn, since a shared machine's speed drifts. `measure` is given the round's number."""
    found: dict[Side, list[Figures]] = {side: [] for side in sides}
    for number in range(warm_up + rounds):
        first = number % len(found)
        for side in [*found, *found][first : first + len(found)]:
            found[side].append(measure(side, number))
    return {side: figures[warm_up:] for side, figures in found.items()}


def ratio(ours: Iterable[float], theirs: Iterable[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
