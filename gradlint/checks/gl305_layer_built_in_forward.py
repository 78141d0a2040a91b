"""GL305: a layer with weights is built inside `forward`."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Called
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries import left_out
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL305", Need(anywhere=Does.BUILD, only_in="forward"))
def layer_built_in_forward(t: Training) -> Iterator[Fault]:
    for called, layer in t.history.targets(Called):
        if t.is_made_for(called, layer) and left_out.is_neglected(t, layer):
            outermost = t.above(layer)[-1]
            yield fault(
                "built",
                outermost.site,
                ALWAYS,
                (called.site, "and called here"),
                what=t.name(outermost),
            )
