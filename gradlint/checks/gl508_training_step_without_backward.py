"""GL508: a `training_step` leads to no backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import contracts
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL508", unless=Does.BACKWARD)
def training_step_without_backward(t: Training) -> Iterator[Fault]:
    return contracts.broken(t, "no-loss", "no-backward", "manual")
