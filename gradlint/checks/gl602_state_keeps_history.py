"""GL602: state is carried to the next step with its graph."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import stale_graphs
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL602")
def state_keeps_history(t: Training) -> Iterator[Fault]:
    return stale_graphs.with_message(t, "carried")
