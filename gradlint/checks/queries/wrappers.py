"""Models that are wrapped for distributed training."""

from __future__ import annotations

from gradlint.analysis.domain.marks import Wrapped
from gradlint.analysis.domain.values import Obj
from gradlint.checks.queries.training import Training

WRAPPED = "the model is wrapped here"


def of_kind(t: Training, kind: str) -> list[tuple[Wrapped, Obj]]:
    return [(wrap, module) for wrap, module in t.history.targets(Wrapped) if wrap.kind == kind]
