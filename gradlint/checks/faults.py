"""What a check finds, before it is put in words."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TypeVar

from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, Site, Step
from gradlint.core.finding import Finding, Related, Severity

M = TypeVar("M", bound=Mark)
ALWAYS, SOMETIMES, UNSETTLED = Certainty
SEVERITIES = {ALWAYS: Severity.ERROR, SOMETIMES: Severity.WARNING, UNSETTLED: Severity.POSSIBLE}


@dataclass(frozen=True)
class Fault:
    message: str  # the name of one of its rule's
    site: Site
    certainty: Certainty
    way: tuple[Step, ...] = ()
    words: dict[str, str] = field(default_factory=dict, compare=False)
    is_clear_cut: bool = False  # what a fix needs to know, and the syntax does not tell, holds
    mark: Mark | None = field(default=None, compare=False)  # where a single one settles it
    unless: Does = Does.NOTHING  # what a caller may do to make right what looks wrong in a function alone
    needs_no_launch: bool = False  # it fails a run even if no launch leads to it
    arm: Site | None = None  # a line of the branch, if only the runs that take that one have the fault
    code: str = ""  # that of the check

    def finding(self) -> Finding:
        span, broken = self.site.span(), rule(self.code)
        levels = SEVERITIES[self.certainty], broken.severity, SEVERITIES[SOMETIMES if self.arm else ALWAYS]
        way = (*self.way, Step(self.arm, "the branch")) if self.arm else self.way
        steps = (Related(step.site.span(), step.message) for step in way)
        related = [each for each in steps if each.span != span]
        found = broken.finding(self.message, span, max(levels, key=attrgetter("rank")), related, **self.words)
        return replace(found, message=f"on one branch, {found.message}") if self.arm else found


def fault(
    message: str, site: Site | None, certainty: Certainty, *way: tuple[Site | None, str], **words: str
) -> Fault:
    """The place of a fault that has none of its own is the first on its way."""
    steps = tuple(Step(place, says) for place, says in way if place)
    return Fault(message, site or steps[0].site, certainty, steps, words)


def by_cause(
    marks: Iterable[M], cause: Callable[[M], object], rank: Callable[[M], int]
) -> list[tuple[M, list[Site]]]:
    """For each cause, its gravest mark and its other sites. A line belongs to one cause only."""
    groups: dict[object, list[M]] = {}
    seen = set()
    for mark in sorted(marks, key=rank):
        line = mark.site.span().order[:3]
        if line not in seen:
            seen.add(line)
            groups.setdefault(cause(mark), []).append(mark)
    return [(first, [other.site for other in others]) for first, *others in groups.values()]
