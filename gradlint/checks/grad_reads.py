"""GL4xx: `.grad` is used where it is None."""

from collections.abc import Iterator, Sequence

from gradlint.checks.common import SEVERITIES, faults, related
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, Event, GradUse, Step
from gradlint.core.finding import Finding, Severity


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    uses = [event for event in events if isinstance(event, GradUse) and _severity(event)]
    for use, others in faults(uses, lambda use: use.source, lambda use: use.site, _rank):
        also = [Step(site, "and used here") for site in others[:1]]
        if _is_cleared(use):
            code, message = "GL402", "silent" if use.bears_none else "crash"
            steps = [*use.cleared_by[:3], *also]
        else:
            code, message = "GL401", "possible" if _severity(use) is Severity.POSSIBLE else "frozen"
            freeze = [Step(use.freeze, "frozen here")] if use.freeze else []
            elsewhere = not use.source.span().shares_a_row(use.site.span())
            steps = [
                *freeze,
                *([Step(use.source, "all parameters are taken here")] if elsewhere else []),
                *also,
            ]
        yield rule(code).finding(message, use.site.span(), _severity(use), related(steps)), use


def _is_cleared(use: GradUse) -> bool:
    return use.cleared_certainty is not Certainty.UNSETTLED


def _severity(use: GradUse) -> Severity | None:
    if _is_cleared(use):
        return Severity.WARNING if use.bears_none else SEVERITIES[use.cleared_certainty]
    if use.in_loop and not (use.bears_none or use.trainable):
        return SEVERITIES[use.freeze_certainty]
    return None


def _rank(use: GradUse) -> int:
    """Under DeepSpeed no `.grad` is there, frozen or not, so that cause goes first."""
    return (_severity(use) or Severity.NOTE).rank + (0 if _is_cleared(use) else len(Severity))
