"""What the checks share."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.values import Mark, Node
from gradlint.core.events import Certainty, Fault, Site, Step
from gradlint.core.finding import Related, Severity

E = TypeVar("E")
SEVERITIES = {
    Certainty.ALWAYS: Severity.ERROR,
    Certainty.SOMETIMES: Severity.WARNING,
    Certainty.UNSETTLED: Severity.POSSIBLE,
}

ALWAYS, SOMETIMES, UNSETTLED = Certainty
Moment = Mark | Node


def fault(
    code: str,
    message: str,
    site: Site | None,
    certainty: Certainty,
    *way: tuple[Site | None, str],
    **words: str,
) -> Fault:
    """The place of a fault that has none of its own is the first on its way."""
    steps = tuple(Step(place, says) for place, says in way if place)
    return Fault(code, message, site or steps[0].site, certainty, steps, words)


def may(one: Moment, *others: Moment) -> bool:
    """Whether one run can have both."""
    return not any(paths.contradicts(one.path, other.path) for other in others)


def must(one: Moment, *others: Moment) -> bool:
    """Whether a run that has the others has this one too."""
    return one.path <= paths.ANYWHERE.union(*(other.path for other in others))


def related(steps: Iterable[Step]) -> list[Related]:
    return [Related(step.site.span(), step.message) for step in steps]


def faults(
    events: Iterable[E], fault: Callable[[E], object], site: Callable[[E], Site], rank: Callable[[E], int]
) -> list[tuple[E, list[Site]]]:
    """For each fault, its gravest event and its other sites. A line belongs to one fault only."""
    groups: dict[object, list[E]] = {}
    seen = set()
    for event in sorted(events, key=rank):
        line = site(event).span().order[:3]
        if line not in seen:
            seen.add(line)
            groups.setdefault(fault(event), []).append(event)
    return [(first, [site(other) for other in others]) for first, *others in groups.values()]
