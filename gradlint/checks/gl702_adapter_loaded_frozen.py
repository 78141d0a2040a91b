"""GL702: an adapter is loaded for inference and then trained."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import By
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import holdings
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check("GL702", Need(anywhere=Does.ADAPT | Does.OPTIMIZE), in_a_framework(Does.ADAPT), unless=ANYTHING)
def adapter_loaded_frozen(t: Training) -> Iterator[Fault]:
    return holdings.frozen_by(t, By.ADAPTER_LOAD)
