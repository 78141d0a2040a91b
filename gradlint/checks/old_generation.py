"""GL201: a loss, or a term of it, comes from `generate`."""

from collections.abc import Iterator, Sequence

from gradlint.checks.queries.common import SEVERITIES, faults, related
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, DeadLoss, Event
from gradlint.core.finding import Finding


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    dead = [event for event in events if isinstance(event, DeadLoss)]
    for event, _ in faults(dead, lambda e: e.site, lambda e: e.site, lambda e: SEVERITIES[e.certainty].rank):
        message = "whole" if event.whole else "term"
        if event.certainty is Certainty.UNSETTLED:
            message = "possible"
        severity = SEVERITIES[event.certainty]
        yield rule("GL201").finding(message, event.site.span(), severity, related(event.way)), event
