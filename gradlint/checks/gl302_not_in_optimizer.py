"""GL302: a module gets gradients that no optimizer applies."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Grouped, Optimizes
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import NONE, Param
from gradlint.analysis.libraries import optimizers
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings, left_out, name_filters
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check("GL302", Need(Does.OPTIMIZE), in_a_framework(Does.OPTIMIZE), unless=ANYTHING)
def not_in_optimizer(t: Training) -> Iterator[Fault]:
    yield from (each for each in t.once(left_out.faults) if each.message != "copy")
    yield from _lost_groups(t)
    yield from name_filters.left_out(t)


def _lost_groups(t: Training) -> Iterator[Fault]:
    settings = t.history.every(Optimizes)
    given = {group: setting for setting in settings for group in setting.groups}
    lists = {group.cells.get(optimizers.PARAMS) for group in given}
    marks = t.history.every(Grouped)
    used = {each.site for each in marks if each.group in given}  # another phase may leave it out on purpose
    for mark in marks:
        listed = mark.group.cells.get(optimizers.PARAMS, NONE)
        if mark.site in used or listed in lists:
            continue
        beside = [
            given[each.group]
            for each in marks
            if each.call_began == mark.call_began and each.group in given and may(each, mark)
        ]
        # They may have been put into other groups.
        lost = {each.identity for each in flattened([listed]) if isinstance(each, Param)}
        lost -= {each.identity for setting in beside for each in setting.parameters}
        if beside and lost and all(each.time > mark.time and not each.is_open for each in beside):
            yield fault("group", mark.site, SOMETIMES, (beside[0].site, holdings.MADE))
