"""GL106: `requires_grad` is forced on a loss."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework


@check("GL106", in_a_framework(Does.FREEZE))
def forced_requires_grad(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, None)
