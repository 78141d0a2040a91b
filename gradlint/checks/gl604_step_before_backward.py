"""GL604: an optimizer steps between a forward pass and its backward."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import stale_graphs
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL604")
def step_before_backward(t: Training) -> Iterator[Fault]:
    return stale_graphs.with_message(t, "stepped")
