"""GL502: gradients are cleared between backward and the step."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BackwardPass, Stepped, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL502")
def zero_grad_before_step(t: Training) -> Iterator[Fault]:
    for backward, step in t.once(updates.by_hand):
        yield from _cleared_too_soon(t, backward, step)


def _cleared_too_soon(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    zeroes = history.between(Zeroed, backward.time, step.time)
    is_applied = any(backward.time < each.time < step.time for each in t.steps(optimizer))
    if is_applied or any(each.subject is None for each in zeroes):  # gradients may be set by hand
        return
    if updates.is_out_of_sight(t, optimizer, backward.time, step.time) or history.hides(
        Does.BACKWARD | Does.STEP, backward.time, step.time
    ):
        return
    for zero in zeroes:
        this = history.round_of(zero.time, step.time)
        is_same_round = not this or backward.time in this or len(t.steps(optimizer)) == 1
        if is_same_round and t.clears(zero, optimizer) and must(zero, backward, step):
            way = (backward.site, backward.says), (step.site, updates.STEPS)
            yield fault("between", zero.site, ALWAYS, *way)
