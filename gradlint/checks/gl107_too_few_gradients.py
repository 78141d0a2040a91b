"""GL107: a Function's `backward` returns fewer gradients than `forward` has inputs."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import contracts
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL107")
def too_few_gradients(t: Training) -> Iterator[Fault]:
    return contracts.broken(t, "too-few")
