"""GL8xx: weights used while ZeRO-3 holds them partitioned."""

from collections.abc import Iterator, Sequence

from gradlint.checks.common import SEVERITIES, faults, related
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, Event, Step, WeightUse
from gradlint.core.finding import Finding


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    uses = [event for event in events if isinstance(event, WeightUse)]
    for use, others in faults(
        uses, lambda u: u.subject, lambda u: u.site, lambda u: SEVERITIES[u.certainty].rank
    ):
        message = "possible" if use.certainty is Certainty.UNSETTLED else use.how
        also = [Step(site, "and used here") for site in others[: 1 if use.why else None]]
        steps = related([*also, *use.why])
        yield rule("GL801").finding(message, use.site.span(), SEVERITIES[use.certainty], steps), use
