"""GL202: the loss, a term or a trained module runs with gradients off."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import futile_thaws, lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL202", *lost_gradients.NEEDS)
def no_grad_loss(t: Training) -> Iterator[Fault]:
    yield from lost_gradients.blamed_on(t, CutKind.NO_GRAD)
    yield from futile_thaws.under_no_grad(t)
