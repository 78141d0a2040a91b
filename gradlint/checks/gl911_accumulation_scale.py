"""GL911: accumulated losses are not divided by their number, or are divided by it twice."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from gradlint.analysis.domain.marks import BackwardPass, Clipped, Divided, GradUse, Stepped, Zeroed
from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import UNSETTLED, Fault, fault
from gradlint.checks.queries import updates, written
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core import facts


@check("GL911")
def accumulation_scale(t: Training) -> Iterator[Fault]:
    for backward, step in t.once(updates.by_hand):
        divisions, loss = _divisions(backward.loss)
        if not (loss and _is_a_mean(loss)):
            continue
        by_library = [each for each in t.history.every(Divided) if each.site is backward.site][:1]
        if not (by_library or _accumulates(t, backward, step)):
            continue
        every: list[Divided | Node] = [*by_library, *divisions]
        for again, first in combinations(every, 2):
            if again.divisor == first.divisor:
                yield fault("twice", first.site, UNSETTLED, (again.site, "and again here"))
        minds_the_scale = facts.property_of(step.optimizer.type, "minds-scale")
        if minds_the_scale and backward.by == "tensor" and not (divisions or _may_rescale(t)):
            yield fault("undivided", backward.site, UNSETTLED, (step.site, updates.STEPS))


def _divisions(loss: Node | None) -> tuple[list[Node], Node | None]:
    """The last operations that are such, the latest first, and what they divide."""
    found = []
    while loss and loss.divisor and not loss.cut:
        found.append(loss)
        loss = loss.inputs[0]
    return found, loss


def _may_rescale(t: Training) -> bool:
    return bool(t.history.every(GradUse) or t.history.every(Clipped))


def _is_a_mean(loss: Node) -> bool:
    reduction = getattr(written.keyword(loss.place, "reduction"), "value", "mean")
    return loss.name == "mean" or (loss.effect == "loss" and reduction == "mean")


def _accumulates(t: Training, backward: BackwardPass, step: Stepped) -> bool:
    """The step comes every so many passes, or after a loop of them."""
    this = t.history.round_of(backward.time)
    if not this or any(must(each, backward) for each in t.history.between(Zeroed, this.start, this.end)):
        return False
    if any(each.time in this and not may(each, step) for each in t.steps(step.optimizer)):
        return False  # the other batches step too
    if step.time in this:
        return any(updates.is_periodic(claim) for claim, _ in step.path - backward.path)
    return this.repeats and t.history.round_of(backward.time, step.time) is not None
