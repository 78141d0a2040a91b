"""GL203: the loss comes from `encode`, a pipeline or another call that switches gradients off."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL203", *lost_gradients.NEEDS)
def inference_call_in_loss(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.INFERENCE_CALL)
