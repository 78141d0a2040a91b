"""GL202: the loss, a term or a trained module runs with gradients off."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.checks.queries import contracts, futile_thaws, lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core.events import CutKind


@check("GL202", *lost_gradients.NEEDS, Need(Does.GRAD_MODE, only_in="step"))
def no_grad_loss(t: Training) -> Iterator[Fault]:
    yield from lost_gradients.blamed_on(t, CutKind.NO_GRAD)
    yield from futile_thaws.under_no_grad(t)
    # It does no harm to a caller that passes no closure, or one that only hands back a number.
    yield from (replace(each, certainty=UNSETTLED) for each in contracts.broken(t, "closure"))
