"""GL105: `all_gather` returns tensors with no graph."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL105", *lost_gradients.NEEDS)
def gather_cuts_graph(t: Training) -> Iterator[Fault]:
    return lost_gradients.blamed_on(t, CutKind.GATHER)
