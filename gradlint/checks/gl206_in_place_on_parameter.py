"""GL206: a parameter is changed in place with gradients on."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Altered, GradRead, Written
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core import facts


@check(
    "GL206",
    Need(anywhere=Does.WRITE_WEIGHT | Does.BUILD, only_in=""),
    Need(Does.OVERWRITE | Does.FREEZE, only_in=""),
)
def in_place_on_parameter(t: Training) -> Iterator[Fault]:
    def is_surely_on(mark: Mark) -> bool:
        """A function's caller may have switched it off, unless the function trains."""
        return t.history.is_script or any(each.time < mark.time for each in t.passes)

    for written, module in t.history.targets(Written):
        if written.is_recorded and module.is_module and is_surely_on(written) and not t.may_be_frozen(module):
            has_weights = module.type == structure.PARAMETER or facts.has_trait(module.type, "has-weights")
            has_gradient = any(read.time < written.time for read in t.on(GradRead, module))
            if has_gradient or (t.is_in_sight(module) and (has_weights or written.is_member)):
                yield fault("update", written.site, ALWAYS)
    changes = t.history.every(Altered)
    for mark in changes:
        leaf = mark.node
        if mark.how == "write" and leaf.effect == "leaf" and not mark.off and is_surely_on(mark):
            is_released = any(each.how == "detach" and each.node is leaf for each in changes)
            if not (is_released or any(node.source for node in graph.attached(*leaf.inputs))):
                yield fault("update", mark.site, SOMETIMES, (leaf.site, "it requires grad from here on"))
