"""GL104: a metric with no gradient is used as a loss."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL104", *lost_gradients.NEEDS)
def metric_as_loss(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.METRIC)
