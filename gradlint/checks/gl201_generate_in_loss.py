"""GL201: a loss, or a term of it, comes from `generate()`."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import DeadLoss
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check(
    "GL201",
    in_a_framework(Does.FORWARD | Does.GENERATE),
    Need(Does.LOSS, Does.GENERATE),
    Need(Does.GENERATE, Does.LOSS),
    unless=ANYTHING,
)
def generate_in_loss(t: Training) -> Iterator[Fault]:
    for dead in t.history.every(DeadLoss):
        message = "possible" if dead.certainty is UNSETTLED else "whole" if dead.whole else "term"
        yield Fault(message, dead.site, dead.certainty, dead.way, mark=dead)
