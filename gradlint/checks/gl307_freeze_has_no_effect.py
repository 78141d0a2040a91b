"""GL307: a statement that looks like a freeze freezes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Futile, Mode, Trainable
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj, Source, options
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries import name_filters, readers, undone_freezes
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core import facts
from gradlint.syntax import tree


@check("GL307", Need(Does.FREEZE), Need(Does.OPTIMIZE), Need(Does.FREEZE | Does.PARAMETERS, Does.BUILD))
def freeze_has_no_effect(t: Training) -> Iterator[Fault]:
    yield from (replace(each, unless=Does.ADAPT) for each in name_filters.futile(t))
    yield from undone_freezes.at_once(t)
    for mark in t.history.every(Futile):
        if mark.how in ("empty", "compared"):
            yield fault(mark.how, mark.site, SOMETIMES, name=mark.name)
    for mark, module in t.history.targets(Futile):
        if mark.how in ("misspelt", "data") or _is_taken_for_a_freeze(t, mark, module):
            yield from _unfreeze(t, mark, module) if mark.sets else _freeze(t, mark, module)


def _freeze(t: Training, mark: Futile, module: Obj) -> Iterator[Fault]:
    proper = (each for each in t.on(Trainable, module) if each.whole and may(each, mark))
    if any(each.value is False or mark.sets is None for each in proper):
        return  # it is also done properly
    if t.optimizers and not t.held(module, t.optimizers):
        yield fault("wasted", mark.site, SOMETIMES)
    else:
        is_sure = mark.sets is False and mark.how != "own"
        message = "module" if mark.how == "own" else mark.how
        yield fault(message, mark.site, ALWAYS if is_sure else SOMETIMES, name=mark.name)


def _unfreeze(t: Training, mark: Futile, module: Obj) -> Iterator[Fault]:
    """It matters only after a freeze, and only if nothing else undoes that."""
    settings = [each for each in t.near(Trainable, module) if may(each, mark)]
    freezes = [each for each in t.on(Trainable, module) if each in settings and each.time < mark.time]
    if freezes and all(each.value is False for each in settings):
        way = freezes[-1].site, "they are frozen here"
        yield fault("unfreeze", mark.site, SOMETIMES, way, name=mark.name or "requires_grad")


def _is_taken_for_a_freeze(t: Training, mark: Futile, target: Obj) -> bool:
    """Whether `requires_grad` is set on a module, and is no flag that the module keeps for itself."""
    if mark.how != "own":
        return (
            kinds.is_known_module(target)
            or any(each is target for _, each in t.history.targets(Mode))
            or _is_called(t, target)
        )
    if mark.sets is not False or not target.is_module or t.near(Trainable, target):
        return False
    has_weights = any(t.is_fresh(each) or each.source is Source.LOADED for each in structure.below(target))
    has_weights = has_weights or facts.has_trait(target.type, "has-weights")
    return has_weights and not any(
        readers.reads_its_own(each, "requires_grad") for each in structure.methods(target)
    )


def _is_called(t: Training, part: Obj) -> bool:
    """Whether the module that holds it calls it, as no tensor can be."""
    for holder in part.owners:
        for name in (str(name) for name, value in holder.attrs.items() if part in options(value)):
            calls = (each for user in readers.users(t, holder, name) for each in tree.calls(user.body))
            if any(each.method == name for each in calls):
                return True
    return False
