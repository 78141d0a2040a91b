"""GL806: an unused pooler makes DistributedDataParallel fail."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, FieldRead
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj
from gradlint.analysis.libraries import building
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, wrappers
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework
from gradlint.core import facts


@check("GL806", in_a_framework(Does.DISTRIBUTE), unless=ANYTHING)
def unused_pooler_under_ddp(t: Training) -> Iterator[Fault]:
    for wrap, module in wrappers.of_kind(t, "ddp"):
        if t.is_whole_program and not wrap.finds_unused:
            for part in structure.below(module):
                if _has_an_idle_pooler(t, part) and t.is_in_sight(part) and t.trained_after(wrap, part):
                    yield fault("pooler", part.site, SOMETIMES, (wrap.site, wrappers.WRAPPED))


def _has_an_idle_pooler(t: Training, model: Obj) -> bool:
    """Whether fields of its outputs are read by name, and none that the pooler makes."""
    fact = facts.for_call(model.type) if model.type else None
    if not fact or "pooler" not in fact.traits or building.TRIMMED in model.attrs or t.may_be_frozen(model):
        return False
    outputs = {call.node for call in t.on(Called, model)}
    fields = {
        read.name for read in t.history.every(FieldRead) if not outputs.isdisjoint(graph.viewed(read.node))
    }
    return bool(fields) and {*fields, *model.parts}.isdisjoint(fact.attributes)
