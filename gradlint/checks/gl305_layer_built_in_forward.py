"""GL305: a layer with weights is built inside `forward`."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Called, Differentiation, Listed, Trainable
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import Need, check


@check("GL305", Need(anywhere=Does.BUILD, only_in="forward"))
def layer_built_in_forward(t: Training) -> Iterator[Fault]:
    for called, layer in t.history.targets(Called):
        if t.is_made_for(called, layer) and _is_neglected(t, layer):
            outermost = t.above(layer)[-1]
            yield fault(
                "built",
                outermost.site,
                ALWAYS,
                (called.site, "and called here"),
                what=t.name(outermost),
            )


def _is_neglected(t: Training, layer: Obj) -> bool:
    """A new layer that is in use, and that nothing freezes or optimizes."""
    return (
        t.is_fresh(layer)
        and t.is_in_sight(layer)
        and not t.on(Listed, layer)
        and not t.on(Trainable, layer)
        and t.held(layer, t.optimizers) <= Holds.MAYBE
        and any(layer in t.sources(mark.loss) for mark in t.history.every(Differentiation))
    )
