"""GL501: a training loop never clears its gradients."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BackwardPass, Stepped, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL501")
def missing_zero_grad(t: Training) -> Iterator[Fault]:
    for backward, step in t.once(updates.by_hand):
        yield from _never_cleared(t, backward, step)


def _never_cleared(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    this = history.round_of(backward.time, step.time)
    if not (
        this
        and this.loop
        and this is history.round_of(step.time)
        and not history.hides(Does.ZERO, this.loop.start, this.loop.end)
    ):
        return
    loop, is_known = this.loop, bool(t.settings(optimizer))
    rounds = [each for each in history.rounds if each.loop is loop]
    if not this.repeats or not all(any(s.time in each for s in t.steps(optimizer)) for each in rounds):
        return
    if optimizer.born > loop.start and (is_known or optimizer.label.startswith("[")):
        return
    zeroes = history.between(Zeroed, loop.start, loop.end) if is_known else history.every(Zeroed)
    is_hidden = updates.is_out_of_sight(t, optimizer, loop.start if is_known else 0, loop.end)
    if not (is_hidden or any(t.may_clear(each, optimizer) and may(each, step) for each in zeroes)):
        certainty = SOMETIMES if is_known else UNSETTLED
        yield fault("missing", step.site, certainty, (backward.site, backward.says))
