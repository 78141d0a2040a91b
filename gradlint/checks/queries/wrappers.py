"""Models that are wrapped for distributed training."""

from __future__ import annotations

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Wrapped
from gradlint.analysis.domain.values import Const, Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.queries.training import Training

WRAPPED = "the model is wrapped here"


def of_kind(t: Training, kind: str) -> list[tuple[Wrapped, Obj]]:
    return [(wrap, module) for wrap, module in t.history.targets(Wrapped) if wrap.kind == kind]


def tells_ranks_apart(claim: object) -> bool:
    if isinstance(claim, paths.Equals):
        return kinds.is_rank(claim.subject) and claim.constant == Const(0)
    return kinds.is_rank(claim)
