"""GL306: a layer is built and never used."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, Constructed
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import idle_layers, readers, twins
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core import facts


@check("GL306", in_a_framework(Does.FORWARD | Does.BUILD), Need(Does.SPARE, Does.BUILD, "__init__"))
def layer_never_called(t: Training) -> Iterator[Fault]:
    yield from twins.passed_over(t)
    if t.is_whole_program and t.passes:
        yield from (replace(each, unless=ANYTHING) for each in _in_a_whole_program(t))


def _in_a_whole_program(t: Training) -> Iterator[Fault]:
    yield from idle_layers.under_ddp(t)
    for _, module in t.history.targets(Constructed):
        if not facts.has_trait(module.type, "no-backward-hook") or not t.near(Called, module):
            continue
        if readers.has_picked_a_part(module):
            continue
        for name, child in structure.children(module):
            if t.near(Called, child) or not name.isidentifier():
                continue
            layers = [
                each
                for each in structure.below(child)
                if each.type != structure.PARAMETER and t.is_fresh(each)
            ]
            is_slip = facts.has_trait(child.type, "normalizes") and _has_busy_twin(t, module, child)
            if not any(
                t.is_in_sight(each) and not t.may_be_frozen(each) for each in layers + [child] * is_slip
            ):
                continue
            if any(t.reaches(each, module) for each in t.passes) and not readers.may_be_read(t, module, name):
                yield fault("norm" if is_slip else "unused", child.owners[module].site, SOMETIMES, name=name)


def _has_busy_twin(t: Training, module: Obj, layer: Obj) -> bool:
    """A spare norm is a common leftover. It is a slip if one just like it is called in two places."""
    twins = (each for _, each in structure.children(module) if each.type == layer.type)
    return any(len({call.site for call in t.on(Called, each)}) > 1 for each in twins)
