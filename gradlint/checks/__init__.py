"""What a program did -> findings.

`review` searches one entry's history for faults. `run` turns those, and the events that the interpreter
settles by itself, into findings. `graph` and `training` answer the questions that the checks share.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.values import RanEarly
from gradlint.checks import (
    cuts,
    grad_mode,
    grad_reads,
    old_adapters,
    old_checkpointing,
    old_distributed,
    old_generation,
    old_hooks,
    optimized,
    order,
    parameters,
    reuse,
    sharded,
)
from gradlint.checks.queries.common import SEVERITIES, UNSETTLED, related
from gradlint.checks.queries.training import Training
from gradlint.core.catalog import rule
from gradlint.core.events import Event, Fault
from gradlint.core.finding import Finding

REVIEWED = (
    old_hooks,
    cuts,
    grad_mode,
    parameters,
    optimized,
    grad_reads,
    order,
    reuse,
    old_adapters,
    old_checkpointing,
    sharded,
    old_distributed,
)
SETTLED = (old_generation, grad_reads, old_adapters, sharded)
# The codes that a history cannot settle when it is out of order.
IN_DOUBT = {RanEarly.NOTHING: (), RanEarly.ACTIONS: ("GL3", "GL4", "GL5", "GL6"), RanEarly.ANYTHING: ("GL",)}


def review(history: History) -> list[Fault]:
    training = Training(history)
    faults = [fault for family in REVIEWED for fault in family.review(training)] if len(history) else []
    in_doubt = IN_DOUBT[history.ran_early]
    return [replace(each, certainty=UNSETTLED) if each.code.startswith(in_doubt) else each for each in faults]


def run(events: Sequence[Event]) -> list[tuple[Finding, Event]]:
    """Each finding, with the event that gave it."""
    found = [each for family in SETTLED for each in family.check(events)]
    taken = {finding.span.order[:3] for finding, _ in found if finding.fails}
    return [*found, *_one_a_line([event for event in events if isinstance(event, Fault)], taken)]


def _one_a_line(faults: list[Fault], taken: set[tuple[str, int, int]]) -> Iterator[tuple[Finding, Event]]:
    for fault in sorted(faults, key=lambda each: SEVERITIES[each.certainty].rank):
        span, broken = fault.site.span(), rule(fault.code)
        if span.order[:3] not in taken:
            taken.add(span.order[:3])
            severity = max(SEVERITIES[fault.certainty], broken.severity, key=lambda each: each.rank)
            way = [place for place in related(fault.way) if place.span != span]
            yield broken.finding(fault.message, span, severity, way, **fault.words), fault
