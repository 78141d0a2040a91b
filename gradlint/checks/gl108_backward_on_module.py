"""GL108: `backward` is defined on a Module, where torch never calls it."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import contracts
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL108")
def backward_on_module(t: Training) -> Iterator[Fault]:
    return contracts.broken(t, "never-called")
