"""GL801 and GL802: weights are used or changed behind the back of ZeRO."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Engine, MasterWritten, Partitioned, Stepped, Written
from gradlint.analysis.domain.values import Const, Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.queries.common import ALWAYS, SEVERITIES, SOMETIMES, fault, faults, may, related
from gradlint.checks.queries.training import Training
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, Event, Fault, Step, WeightUse
from gradlint.core.finding import Finding


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    uses = [event for event in events if isinstance(event, WeightUse)]
    ungatherable = {use.site for use in uses if not use.can_gather}  # on one of the ways there
    for use, others in faults(
        uses, lambda u: u.subject, lambda u: u.site, lambda u: SEVERITIES[u.certainty].rank
    ):
        message = "possible" if use.certainty is Certainty.UNSETTLED else use.how
        also = [Step(site, "and used here") for site in others[: 1 if use.why else None]]
        steps = related([*also, *use.why])
        finding = rule("GL801").finding(message, use.site.span(), SEVERITIES[use.certainty], steps)
        yield finding, replace(use, can_gather=False) if use.site in ungatherable else use


def review(t: Training) -> Iterator[Fault]:
    if any(t.history.every(MasterWritten)):
        return
    for write, module in t.history.targets(Written):
        earlier = [each for each in t.on(Engine, module) if each.time < write.time and may(each, write)]
        if write.read_only and any(each.setup.zero.stage == 3 for each in t.on(Partitioned, module)):
            way = write.read_only, "this gather has no `modifier_rank`"
            by_first = all(_holds_on_rank_zero(*each) for each in write.path)
            yield replace(fault("GL802", "gather", write.site, SOMETIMES, way), is_clear_cut=by_first)
        elif (
            earlier
            and all(each.setup.zero.stage in (1, 2) for each in earlier)
            and not t.may_be_frozen(module)
        ):
            step = next((each for each in t.history.every(Stepped) if each.time > write.time), None)
            if step and t.trained_after(write, module) and earlier[0].setup.certainty is ALWAYS:
                why = [(each.site, each.message) for each in earlier[0].setup.zero.why]
                yield fault(
                    "GL802", "step", write.site, SOMETIMES, (step.site, "this step restores it"), *why
                )


def _holds_on_rank_zero(claim: object, truth: bool) -> bool:
    if not any(map(kinds.is_rank, paths.subjects(claim))):
        return True
    if isinstance(claim, paths.Equals):
        return truth == (claim.constant == Const(0))
    return truth and isinstance(claim, Obj) and claim.label.startswith("is_")  # as `is_main_process`
