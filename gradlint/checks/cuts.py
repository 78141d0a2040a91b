"""GL1xx and GL2xx: a loss, or a term of it, has no graph."""

from collections.abc import Iterator, Sequence

from gradlint.checks.common import SEVERITIES, faults, related
from gradlint.core.catalog import CUT_CODES, rule
from gradlint.core.events import Certainty, CutKind, DeadLoss, Event
from gradlint.core.finding import Finding


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    # `detach` and `no_grad` are written on purpose, so only a backward that must fail counts against them.
    dead = [
        event
        for event in events
        if isinstance(event, DeadLoss)
        and (event.kind is CutKind.GENERATE or event.certainty is Certainty.ALWAYS)
    ]
    for event, _ in faults(dead, lambda e: e.site, lambda e: e.site, _rank):
        message = "whole" if event.whole else "term"
        if event.certainty is Certainty.UNSETTLED:
            message = "possible"
        severity = SEVERITIES[event.certainty]
        yield (
            rule(CUT_CODES[event.kind]).finding(message, event.site.span(), severity, related(event.way)),
            event,
        )


def _rank(event: DeadLoss) -> int:
    return SEVERITIES[event.certainty].rank
