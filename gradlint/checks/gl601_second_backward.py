"""GL601: a graph is back-propagated after it was freed."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import stale_graphs
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL601")
def second_backward(t: Training) -> Iterator[Fault]:
    return stale_graphs.with_message(t, "loop", "twice")
