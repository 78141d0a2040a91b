"""GL102: `argmax`, a threshold or rounding leaves the loss without a gradient."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL102", *lost_gradients.NEEDS)
def no_derivative(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.NO_DERIVATIVE)
