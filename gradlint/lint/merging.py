"""From the claims of all tasks to the findings. The order of the tasks has no part in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradlint.core.finding import Finding, Severity
from gradlint.lint.tasks import Claim, Outcome


def findings(outcomes: list[Outcome]) -> Iterator[Finding]:
    """A line gets one, the gravest."""
    followed = {name for outcome in outcomes for name in outcome.followed}
    by_line: dict[object, list[Claim]] = {}
    for claim in (claim for outcome in outcomes for claim in outcome.claims):
        finding = claim.finding
        if finding.code.startswith("GL0"):
            yield finding
        elif not (
            finding.severity is Severity.POSSIBLE and claim.alone_in in followed
        ):  # its callers settle it
            by_line.setdefault(finding.span.order[:3], []).append(claim)
    yield from map(_gravest, by_line.values())


def _gravest(claims: Iterable[Claim]) -> Finding:
    """Its fix must suit every way to it."""
    first, *others = (claim.finding for claim in sorted(claims, key=_rank))
    alike = (
        each
        for each in others
        if (each.code, each.span, each.severity) == (first.code, first.span, first.severity)
    )
    return first if all(each.fix for each in alike) else replace(first, fix=None)


def _rank(claim: Claim) -> tuple[object, ...]:
    """A caller tells more than the function alone. Files' names decide only between like findings."""
    finding = claim.finding
    way = [(step.message, step.span.order[1:]) for step in finding.related]
    kind = finding.severity.rank, claim.alone_in is not None, finding.code, finding.span.column
    return *kind, -len(way), finding.message, way, [span.filename for span in finding.spans]
