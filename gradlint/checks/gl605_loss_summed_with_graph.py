"""GL605: losses are summed across steps with their graphs."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Accumulated, BackwardPass, Differentiation, Returned
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL605")
def loss_summed_with_graph(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(Accumulated):
        this = t.history.round_of(mark.time)
        if not this or any(
            mark.node in t.attached(each.loss)
            for each in t.history.every(Differentiation)
            if not isinstance(each, Returned)
        ):
            continue
        for backward in t.history.between(BackwardPass, this.start, this.end):
            shared = t.certain.shared(mark.node, backward.loss)
            if may(backward, mark) and any(each.is_term and each.time in this for each in shared):
                yield fault("summed", mark.site, SOMETIMES, (backward.site, backward.says))
