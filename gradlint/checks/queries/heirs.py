"""A model that takes the place of the one whose weights the optimizer holds."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Exposed, Optimizes, Stepped, Superseded, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings, updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training


def faults(t: Training) -> Iterator[Fault]:
    for mark, old in t.history.targets(Superseded):
        if old.owners or t.history.between(Optimizes, mark.heir.born, float("inf")):
            continue  # a module's new part is an added layer; and a later optimizer may take the heir
        for backward, step in t.once(updates.by_hand):
            if backward.time < mark.time or not may(mark, backward, step):
                continue
            setting = _setting_for(t, step.optimizer, old, mark)
            trained = [each for each in t.sources(backward.loss) if mark.heir in t.above(each)]
            if setting and trained and not _may_be_mended(t, setting, mark, step.time):
                way = (setting.site, holdings.MADE), (step.site, "and steps here")
                yield fault("replaced", mark.site, SOMETIMES, *way)
                break


def _setting_for(t: Training, optimizer: Obj, old: Obj, mark: Superseded) -> Optimizes | None:
    earlier = (
        each for each in t.settings(optimizer) if old.born < each.time < mark.heir.born and may(each, mark)
    )
    return next((e for e in earlier if any(old in t.above(each.owner) for each in e.parameters)), None)


def _may_be_mended(t: Training, setting: Optimizes, mark: Superseded, end: int) -> bool:
    """The heir has old weights or is frozen, its gradients are used by hand, or the optimizer is changed."""
    heir = mark.heir
    parts = structure.below(heir)
    if any(each.born < setting.time for each in parts) or t.may_be_frozen(heir) or t.reads_tensor_gradients:
        return True
    if any(each.is_by_hand for each in t.history.between(Zeroed, mark.time, end)):
        return True
    sites, born = {each.site for each in t.steps(setting.optimizer)}, structure.lineage(heir)[0].born
    if any(each.site in sites and each.optimizer.born > born for each in t.history.every(Stepped)):
        return True  # the optimizer has been replaced too
    is_shown = any(mark.time < each.time < end for each in t.on(Exposed, setting.optimizer))
    return is_shown or t.history.hides(Does.OPTIMIZE, mark.time, end)
