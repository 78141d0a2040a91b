"""GL301: every parameter of the model is frozen."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import By
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import holdings, name_filters
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check(
    "GL301",
    Need(Does.OPTIMIZE, Does.FREEZE),
    Need(Does.FREEZE, Does.OPTIMIZE),
    in_a_framework(Does.FREEZE),
    unless=ANYTHING,
)
def nothing_trains(t: Training) -> Iterator[Fault]:
    return (name_filters.nothing_left(t, each) for each in holdings.frozen_by(t, By.USER))
