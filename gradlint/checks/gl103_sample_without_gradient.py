"""GL103: a value drawn with `sample()` is used as if it had a gradient."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL103", *lost_gradients.NEEDS)
def sample_without_gradient(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.SAMPLE)
