"""From the claims of all tasks to the findings. The order of the tasks has no part in it.

A caller may make right what looks wrong in a function alone, as by stepping its optimizer. Each check says
which actions would (`unless`). If an outermost unit follows the function to its end and sees one of them, the
function's own claim is dropped.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradlint.core.finding import Finding
from gradlint.lint.tasks import Claim, FunctionName, Outcome, Visit


def findings(outcomes: list[Outcome]) -> Iterator[Finding]:
    """A line gets one, the gravest."""
    claims = [claim for outcome in outcomes for claim in outcome.claims]
    yield from (claim.finding for claim in claims if claim.finding.code.startswith("GL0"))
    callers = Callers([visit for outcome in outcomes for visit in outcome.visits])
    claims = [each for each in claims if not (each.finding.code.startswith("GL0") or callers.overrule(each))]
    outermost = [each for each in claims if each.alone_in not in callers.followed]
    told = {place for each in outermost for place in _places(each.finding)}
    # A caller's doubt about other code does not weaken a fault that no caller could make right.
    settled = {
        p for each in outermost if each.finding.fails or each.is_untaken for p in _places(each.finding)
    }
    by_line: dict[object, list[Claim]] = {}
    for claim in claims:
        known = settled if claim.yields_to == 0 else told
        if claim.alone_in not in callers.followed or known.isdisjoint(_places(claim.finding)):
            by_line.setdefault(claim.finding.span.order[:3], []).append(claim)
    yield from map(_gravest, by_line.values())


class Callers:
    """What the outermost units have seen. They know more than a function does alone."""

    def __init__(self, visits: list[Visit]) -> None:
        self.followed = {function for visit in visits for function, _ in visit.functions}
        self._seen: dict[FunctionName | None, int] = {}
        for visit in visits:
            if visit.unit not in self.followed:
                for function, actions in visit.functions:
                    self._seen[function] = self._seen.get(function, 0) | actions

    def overrule(self, claim: Claim) -> bool:
        if claim.alone_in not in self._seen or (claim.lies_in and claim.lies_in not in self._seen):
            return False
        return claim.yields_to is None or bool(claim.yields_to & self._seen[claim.alone_in])


def _places(finding: Finding) -> set[object]:
    return {(finding.code, span.order[:3]) for span in finding.spans}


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
    """A caller tells more than the function alone, and a later rule is the more particular.

    Files' names decide only between like findings.
    """
    finding = claim.finding
    way = [(step.message, step.span.order[1:]) for step in finding.related]
    kind = finding.severity.rank, claim.alone_in is not None, -int(finding.code[2:]), finding.span.column
    return *kind, -len(way), finding.message, way, [span.filename for span in finding.spans]
