"""GL801: a weight is used while ZeRO-3 holds it partitioned."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import WeightUse
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SEVERITIES, UNSETTLED, Fault, by_cause
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core.events import Step


@check(
    "GL801",
    Need(Does.WEIGHTS, Does.DEEPSPEED),
    Need(Does.BUILD, Does.DEEPSPEED),
    Need(Does.DEEPSPEED, Does.WEIGHTS),
    in_a_framework(Does.DEEPSPEED),
    unless=ANYTHING,
)
def partitioned_weight(t: Training) -> Iterator[Fault]:
    uses = t.history.every(WeightUse)
    ungatherable = {use.site for use in uses if not use.can_gather}  # on one of the ways there
    for use, others in by_cause(
        uses, lambda each: each.subject, lambda each: SEVERITIES[each.certainty].rank
    ):
        message = "possible" if use.certainty is UNSETTLED else use.how
        also = [Step(site, "and used here") for site in others[: 1 if use.why else None]]
        yield Fault(
            message,
            use.site,
            use.certainty,
            (*also, *use.why),
            is_clear_cut=use.site not in ungatherable,
            mark=use,
        )
