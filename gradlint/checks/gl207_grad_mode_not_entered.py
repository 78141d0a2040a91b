"""GL207: `torch.no_grad()` stands as a statement, and does nothing."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Futile
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL207", Need(Does.IDLE_MANAGER))
def grad_mode_not_entered(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(Futile):
        if mark.how == "manager":
            yield fault("bare", mark.site, ALWAYS, name=mark.name)
