"""GL502: gradients are cleared between backward and the step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import (
    BackwardPass,
    Exposed,
    GradRead,
    Skipped,
    Stepped,
    Unresolved,
    Zeroed,
)
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import holds_throughout, may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL502")
def zero_grad_before_step(t: Training) -> Iterator[Fault]:
    for backward, step in t.once(updates.by_hand):
        yield from _cleared_too_soon(t, backward, step)


def _cleared_too_soon(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    if any(
        each.optimizer is optimizer and may(each, step)
        for each in history.between(Stepped, backward.time, step.time)
    ):
        return  # they have been applied
    for zero in history.between(Zeroed, backward.time, step.time):
        this = history.round_of(zero.time, step.time)
        is_same_round = not this or backward.time in this or len(t.steps(optimizer)) == 1
        is_same_round = is_same_round or _comes_too_late(t, backward, step)
        if not (is_same_round and t.clears(zero, optimizer) and must(zero, backward, step)):
            continue
        if _drops_a_bad_batch(t, backward, zero, step):
            continue
        stretch = zero.time, step.time
        is_set_by_hand = any(each.is_by_hand for each in history.between(Zeroed, *stretch))
        is_set_by_hand |= bool(history.between(GradRead, *stretch)) or updates.may_be_read_unseen(
            t, optimizer, *stretch
        )
        is_set_by_hand |= t.has_doubts and bool(history.between(Unresolved, *stretch))
        is_unseen = any(history.between(kind, *stretch) for kind in (Exposed, Skipped, Unresolved))
        is_unseen = is_unseen and updates.may_be_done_unseen(
            t, Does.BACKWARD | Does.READ_GRAD, optimizer, *stretch
        )
        if not (is_set_by_hand or is_unseen):
            way = (backward.site, backward.says), (step.site, updates.STEPS)
            found = fault("between", zero.site, ALWAYS, *way)
            # Whoever makes the optimizer knows whether it needs gradients at all.
            yield found if t.settings(optimizer) else replace(found, unless=Does.OPTIMIZE)


def _drops_a_bad_batch(t: Training, backward: BackwardPass, zero: Zeroed, step: Stepped) -> bool:
    """A test of this batch leads here, and other batches take another step. A scaler needs this one."""
    since = Stretch(backward.site, backward.time)
    is_tested = any(not holds_throughout(claim, since) for claim, _ in zero.path - backward.path)
    return is_tested and any(each.site is not step.site for each in t.steps(step.optimizer))


def _comes_too_late(t: Training, backward: BackwardPass, step: Stepped) -> bool:
    """Whether the same backward pass follows the step in every round, and no other step follows that."""
    this, following = t.history.round_of(step.time), t.next_backward(step)
    if not (this and following and following.site is backward.site and following.time in this):
        return False
    is_applied = any(following.time < each.time < this.end for each in t.steps(step.optimizer))
    return not is_applied and must(step, following) and must(following, step)
