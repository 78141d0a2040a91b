"""Layers that DistributedDataParallel waits for, and that no forward pass of this program calls."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, WrapperCalled
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, readers, wrappers
from gradlint.checks.queries.training import Training


def under_ddp(t: Training) -> Iterator[Fault]:
    """Alone such a layer is a spare for another run. Here it makes the second step raise."""
    for wrap, model in wrappers.of_kind(t, "ddp"):
        if wrap.finds_unused or not t.on(WrapperCalled, model) or t.history.hides(Does.LAYERS, wrap.time):
            continue
        if not t.trained_after(wrap, model):
            continue
        used = {node.source for node in graph.behind(*(each.loss for each in t.passes)) if node.source}
        for holder in structure.below(model):
            parts = dict(structure.children(holder)) if holder.cls and not t.on(Called, holder) else {}
            if readers.has_picked_a_part(holder) or not any(t.near(Called, e) for e in parts.values()):
                continue
            for name, layer in parts.items():
                adoption = layer.owners[holder]
                if name.isidentifier() and adoption.path <= wrap.path and _is_idle(t, layer, used):
                    way = (holder.site, "no call of this module comes to it"), (wrap.site, wrappers.WRAPPED)
                    yield fault("ddp", adoption.site, SOMETIMES, *way, name=name)


def _is_idle(t: Training, layer: Obj, used: set[Obj]) -> bool:
    if t.near(Called, layer) or any(layer in t.above(each) for each in used):
        return False
    weighted = (
        each for each in structure.below(layer) if each.type != structure.PARAMETER and t.is_fresh(each)
    )
    return any(t.is_in_sight(each) and not t.may_be_frozen(each) for each in weighted)
