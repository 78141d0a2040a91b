"""Parts of a model that a setting makes trainable, just before adapters freeze them whatever it says."""

from __future__ import annotations

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Injected, Trainable
from gradlint.analysis.domain.values import Cond, Obj
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training


def overruled(t: Training, injected: Injected, model: Obj) -> Trainable | None:
    """A script that refuses one such setting along with adapters expects the others to have their effect."""
    switches = [
        (mark, part)
        for mark, part in t.history.targets(Trainable)
        if mark.when and mark.time < injected.time and may(mark, injected) and model in t.above(part)[1:]
    ]
    refused = [part for mark, part in switches if _rules_out(injected.path, mark.when)]
    allowed = (
        mark for mark, part in reversed(switches) if part not in refused and not t.freeze(part, injected)
    )
    return next(allowed, None) if refused else None


def _rules_out(path: paths.Path, more: paths.Path) -> bool:
    """Also by a guard such as `if a and b: raise`."""
    refused = (claim for claim, truth in path if not truth and isinstance(claim, paths.Both))
    return paths.contradicts(path, more) or any(
        all(isinstance(side, Cond) and side.if_true <= path | more for side in both) for both in refused
    )
