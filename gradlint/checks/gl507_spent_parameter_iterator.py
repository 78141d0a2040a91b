"""GL507: an iterator over parameters is read twice."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Spent
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check(
    "GL507",
    Need(Does.PARAMETERS, Does.OPTIMIZE),
    Need(Does.PARAMETERS, Does.FREEZE),
    Need(Does.PARAMETERS, only_in=""),
)
def spent_parameter_iterator(t: Training) -> Iterator[Fault]:
    for spent in t.history.every(Spent):
        way = (spent.made, "it is made here"), (spent.first.site, "and used up here")
        yield fault("spent", spent.site, ALWAYS if must(spent.first, spent) else SOMETIMES, *way)
