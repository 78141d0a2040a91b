"""GL305: a layer with weights is built inside `forward`."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, Differentiation, Listed, Returned, Trainable, Written
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.syntax import tree


@check("GL305", Need(anywhere=Does.BUILD, only_in="forward"))
def layer_built_in_forward(t: Training) -> Iterator[Fault]:
    yield from _parameters(t)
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


def _parameters(t: Training) -> Iterator[Fault]:
    """Those that a `forward` makes and drops. One of zeros or ones is as a rule meant for a constant."""
    for returned in t.history.every(Returned):
        call = t.history.call_of(returned.time)
        for made in t.sources(returned.loss) if call and returned.is_hook else ():
            is_dropped = call and made.type == structure.PARAMETER and made.born in call and not made.owners
            if is_dropped and _is_random(t, made) and _is_neglected(t, made):
                yield fault("built", made.site, SOMETIMES, (returned.site, "used here"), what=t.name(made))


def _is_random(t: Training, parameter: Obj) -> bool:
    calls = tree.calls(parameter.site) if parameter.site else ()
    return any(each.called in ("rand", "randn") for each in calls) or bool(t.on(Written, parameter))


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
