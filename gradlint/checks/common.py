"""What the checks share."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from gradlint.core.events import Certainty, Site, Step
from gradlint.core.finding import Related, Severity

E = TypeVar("E")
SEVERITIES = {
    Certainty.ALWAYS: Severity.ERROR,
    Certainty.SOMETIMES: Severity.WARNING,
    Certainty.UNSETTLED: Severity.POSSIBLE,
}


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
