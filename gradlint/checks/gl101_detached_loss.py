"""GL101: a detached value leaves the loss, a term or a module without a gradient."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.checks.faults import Fault
from gradlint.checks.queries import inner_loops, lost_gradients
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL101", *lost_gradients.NEEDS)
def detached_loss(t: Training) -> Iterator[Fault]:
    yield from lost_gradients.blamed_on(t, CutKind.DETACH)
    yield from inner_loops.cut_by_a_copy(t)
