"""GL307: a statement that looks like a freeze freezes nothing."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Futile, Trainable
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries import name_filters, undone_freezes
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL307", Need(Does.FREEZE), Need(Does.OPTIMIZE), Need(Does.FREEZE | Does.PARAMETERS, Does.BUILD))
def freeze_has_no_effect(t: Training) -> Iterator[Fault]:
    yield from name_filters.futile(t)
    yield from undone_freezes.at_once(t)
    for mark in t.history.every(Futile):
        if mark.how == "empty":
            yield fault("empty", mark.site, SOMETIMES, name=mark.name)
    for mark, module in t.history.targets(Futile):
        is_frozen_anyway = any(each.value is False and each.whole for each in t.on(Trainable, module))
        is_left_alone = bool(t.optimizers) and not t.held(module, t.optimizers)
        if not is_frozen_anyway and (mark.how != "module" or kinds.is_known_module(module)):
            message, certainty = ("wasted", SOMETIMES) if is_left_alone else (mark.how, ALWAYS)
            yield fault(message, mark.site, certainty, name=mark.name)
