"""GL303: parameters are copied, replaced, added or unfrozen after the optimizer was made."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import heirs, holdings, left_out
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework


@check("GL303", in_a_framework(Does.OPTIMIZE), unless=ANYTHING)
def outdated_optimizer(t: Training) -> Iterator[Fault]:
    yield from (each for each in t.once(holdings.outdated) if each.message != "sharding")
    yield from (each for each in t.once(left_out.faults) if each.message == "copy")
    if not t.once(left_out.faults):  # which name the same cause
        yield from heirs.faults(t)
