"""GL705: a new head is frozen when the adapters are added."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Loaded
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import injections
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework


@check("GL705", in_a_framework(Does.ADAPT), unless=ANYTHING)
def head_left_frozen(t: Training) -> Iterator[Fault]:
    for injected, model in injections.trained(t):
        is_thawed = any(each.time > injected.time for each in injections.thaws(t, model))
        if injected.heads and not (is_thawed or t.near(Loaded, model)):
            name, site = injected.heads[0]
            way = (site, "it is made here"), (injected.site, "and frozen here")
            yield fault("head", injected.config or injected.site, SOMETIMES, *way, what=name)
