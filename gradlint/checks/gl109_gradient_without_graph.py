"""GL109: a loss is made of a gradient that was taken without `create_graph`."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL109", *lost_gradients.NEEDS)
def gradient_without_graph(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.GRADIENT)
