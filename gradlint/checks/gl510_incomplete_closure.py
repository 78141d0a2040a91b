"""GL510: the closure of an L-BFGS step does not compute the loss and its gradients afresh."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import (
    BackwardPass,
    Differentiation,
    Evaluated,
    Exposed,
    Stepped,
    Unresolved,
    Zeroed,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import NONE
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check

ONCE = "this runs only once"


@check("GL510", Need(anywhere=Does.STEP | Does.OPTIMIZE))
def incomplete_closure(t: Training) -> Iterator[Fault]:
    marks = t.history.every(Evaluated)
    for mark in marks:
        if mark.result is None:
            # A test of the optimizer's class may choose between two steps.
            is_alone = all(each.site is mark.site for each in t.steps(mark.optimizer))
            if is_alone and all(each.optimizer is mark.optimizer for each in _steps_at(t, mark)):
                yield fault("none", mark.site, ALWAYS, (mark.optimizer.site, "it is made here"))
        elif mark.result == NONE:
            yield fault("no-loss", mark.site, ALWAYS)
        elif mark.repeats:
            yield from _repeated(t, mark)


def _steps_at(t: Training, mark: Evaluated) -> Iterator[Stepped]:
    return (each for each in t.history.every(Stepped) if each.site is mark.site)


def _repeated(t: Training, mark: Evaluated) -> Iterator[Fault]:
    history, optimizer, inside = t.history, mark.optimizer, (mark.began, mark.time)
    zeroes = history.between(Zeroed, *inside)
    if any(each.is_by_hand for each in zeroes):
        return  # it sets the gradients by hand
    if not history.between(Differentiation, *inside):
        is_delegated = any(history.between(kind, *inside) for kind in (Exposed, Unresolved))
        if not (is_delegated or updates.may_be_done_unseen(t, Does.BACKWARD, optimizer, *inside)):
            outside = [(each.site, ONCE) for each in [t.last_backward(mark)] if each]
            yield fault("no-backward", mark.site, SOMETIMES, *outside)
    for backward in history.between(BackwardPass, *inside)[:1]:
        older = (n for n in t.attached(backward.loss) if n.effect == "layer" and n.time < mark.began)
        if stale := next((n for n in older if n.source and t.holds(optimizer, n.source) >= Holds.SOME), None):
            yield fault("no-forward", mark.site, SOMETIMES, (stale.site, ONCE))
        elif not (
            any(t.may_clear(each, optimizer) for each in zeroes)
            or updates.may_be_done_unseen(t, Does.ZERO, optimizer, *inside)
        ):
            yield fault("no-clear", mark.site, SOMETIMES, (backward.site, backward.says))
