"""A trace's terms, grouped into losses by their backward line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradlint.core.finding import Span
from gradlint.core.observation import LossTerm, Status
from gradlint.core.text import counted


@dataclass(frozen=True)
class TermGroup:
    """The terms of the loss that one line back-propagates."""

    backward: Span
    terms: Sequence[LossTerm]


def group(terms: Sequence[LossTerm], most: int) -> tuple[list[TermGroup], str]:
    """The losses with `most` terms in all, dead ones first; and a sentence on those left out."""
    distinct = list(dict.fromkeys(terms))
    ranked = sorted(distinct, key=lambda term: not is_dead(term))
    kept, rest = set(ranked[:most]), ranked[most:]
    by_backward = defaultdict(list)
    for term in distinct:
        if term in kept:
            by_backward[term.backward].append(term)
    note = f"Left out: {counted(total(rest), 'more term')}, {total(filter(is_dead, rest))} of them dead."
    return [TermGroup(*each) for each in by_backward.items()], note if rest else ""


def total(terms: Iterable[LossTerm]) -> int:
    return sum(term.repeats for term in terms)


def is_dead(term: LossTerm) -> bool:
    return term.cut is not None or not term.reaches


def is_cut_on_its_line(term: LossTerm) -> bool:
    """Whether one quoted line shows both the term and its cut."""
    return term.cut is not None and term.cut.shares_a_row(term.span) and term.cut.row == term.span.row


def outcome(term: LossTerm) -> tuple[Status, str]:
    """The status whose mark a term borrows, and what it says."""
    if is_dead(term):
        return Status.UNREACHED, "cut" if term.cut else "reaches nothing"
    verb = "reaches" if term.repeats == 1 else f"{term.repeats} terms reach"
    return Status.LEARNING, f"{verb} {counted(term.reaches, 'tensor')}"
