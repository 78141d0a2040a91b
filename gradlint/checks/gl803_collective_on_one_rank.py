"""GL803: a call that needs every rank runs on some only."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Collective
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import wrappers
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check(
    "GL803", Need(Does.RANK, Does.DISTRIBUTE), Need(Does.RANK, Does.DEEPSPEED | Does.WEIGHTS), unless=ANYTHING
)
def collective_on_one_rank(t: Training) -> Iterator[Fault]:
    calls = t.history.every(Collective)
    for call in calls:
        for claim, truth in (each for each in call.path if wrappers.tells_ranks_apart(each[0])):
            others = (each for each in calls if each.name == call.name and (claim, not truth) in each.path)
            have_raised = any((claim, not truth) in path for path in t.history.raises)
            if not (have_raised or any(others)):
                yield fault("one-rank", call.site, SOMETIMES, name=call.name)
