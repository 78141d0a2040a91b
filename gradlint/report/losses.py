"""A trace's terms, grouped into losses by their backward line."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradlint.core.finding import Finding, Span, Verdict
from gradlint.core.observation import LossTerm, Status
from gradlint.core.text import counted


@dataclass(frozen=True)
class TermGroup:
    """The terms of the loss that one line back-propagates."""

    backward: Span
    terms: Sequence[LossTerm]


def standing(terms: Iterable[LossTerm], findings: Sequence[Finding]) -> list[LossTerm]:
    """Without the constants that are to blame for nothing."""
    faults = [each.span for each in findings if each.fails and each.verdict is Verdict.CONFIRMED]
    return [
        term for term in terms if term.is_proven or (term.cut and any(map(term.cut.shares_a_row, faults)))
    ]


def group(terms: Sequence[LossTerm], most: int) -> tuple[list[TermGroup], str]:
    """The losses with `most` terms in all, dead ones first; and a sentence on those left out."""
    distinct = list(dict.fromkeys(terms))
    ranked = sorted(distinct, key=lambda term: not is_dead(term))
    kept, rest = set(ranked[:most]), ranked[most:]
    by_backward = defaultdict(list)
    for term in distinct:
        if term in kept:
            by_backward[term.backward].append(term)
    for listed in by_backward.values():
        listed.sort(key=lambda term: term.span.order)
    note = f"Left out: {counted(total(rest), 'more term')}, {total(filter(is_dead, rest))} of them dead."
    return [TermGroup(*each) for each in by_backward.items()], note if rest else ""


def total(terms: Iterable[LossTerm]) -> int:
    return sum(term.repeats for term in terms)


def is_dead(term: LossTerm) -> bool:
    return term.cut is not None or not term.reaches


def outcome(term: LossTerm) -> tuple[Status, str]:
    """The status whose mark a term borrows, and what it says."""
    if is_dead(term):
        return Status.UNREACHED, "cut" if term.cut else "reaches nothing"
    verb = "reaches" if term.repeats == 1 else f"{term.repeats} terms reach"
    return Status.LEARNING, f"{verb} {counted(term.reaches, 'tensor')}"
