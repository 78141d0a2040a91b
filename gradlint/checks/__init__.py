"""Events -> findings, one file for each family of codes."""

from collections.abc import Sequence

from gradlint.checks import adapters, cuts, grad_reads, sharded
from gradlint.core.events import Event
from gradlint.core.finding import Finding


def run(events: Sequence[Event]) -> list[tuple[Finding, Event]]:
    """Each finding, with the event that gave it."""
    return [found for family in (cuts, grad_reads, adapters, sharded) for found in family.check(events)]
