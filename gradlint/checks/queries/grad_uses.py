"""Uses of a parameter's `.grad` where it may be None."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import GradUse
from gradlint.checks.faults import SEVERITIES, SOMETIMES, UNSETTLED, by_cause
from gradlint.checks.queries.training import Training
from gradlint.core.events import Certainty, Step
from gradlint.core.finding import Severity


def gravest(t: Training) -> Iterator[tuple[GradUse, list[Step]]]:
    """One for each loop over parameters, with the other places that belong to it."""
    uses = [use for use in t.history.every(GradUse) if certainty(use)]
    for use, others in by_cause(uses, lambda use: use.source, _rank):
        also = [Step(site, "and used here") for site in others[:1]]
        if not use.read.span().shares_a_row(use.site.span()):
            also.insert(0, Step(use.read, "it is read here"))
        yield use, also


def is_cleared(use: GradUse) -> bool:
    return use.cleared_certainty is not UNSETTLED


def certainty(use: GradUse) -> Certainty | None:
    if is_cleared(use):
        return SOMETIMES if use.bears_none else use.cleared_certainty
    return use.freeze_certainty if use.in_loop and not (use.bears_none or use.trainable) else None


def _rank(use: GradUse) -> int:
    """Under DeepSpeed no `.grad` is there, frozen or not, so that cause goes first."""
    return SEVERITIES[certainty(use) or UNSETTLED].rank + (0 if is_cleared(use) else len(Severity))
