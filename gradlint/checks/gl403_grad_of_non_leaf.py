"""GL403: `.grad` is read from a tensor that backward does not fill."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Altered, GradRead, InputsAttached, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node
from gradlint.analysis.libraries import gradients
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.syntax import tree


@check("GL403", Need(Does.READ_GRAD), in_a_framework(Does.READ_GRAD), unless=Does.FREEZE)
def grad_of_non_leaf(t: Training) -> Iterator[Fault]:
    reads = t.history.every(GradRead)
    tested = {read.node for read in reads if read.result and gradients.TESTED in read.result.attrs}
    for read in (each for each in reads if each.node not in tested):
        if read.node:
            yield from _not_a_leaf(t, read, read.node)
        elif read.is_constant and _has_no_leaves(t):
            yield fault("constant", read.site, ALWAYS)


def _not_a_leaf(t: Training, read: GradRead, node: Node) -> Iterator[Fault]:
    if node.effect == "leaf" and node.inputs:
        yield from _still_a_result(t, read, node.inputs[0])
    if node.effect in ("leaf", "weight", "given", "unknown", "join") or t.history.every(InputsAttached):
        return
    if graph.is_an_unknown_method(node):
        return  # it may hand out leaves
    if node.effect == "compute" and isinstance(node.site, tree.Attribute) and node.name not in ("T", "mT"):
        return  # an attribute, so what has it was no tensor after all
    is_kept = any(each.how in ("retain", "leaf") and each.node is node for each in t.history.every(Altered))
    is_set = any(each.is_by_hand for each in t.history.between(Zeroed, node.time, read.time))
    origin = next((each for each in graph.behind(node) if each.effect in ("leaf", "layer", "weight")), None)
    if origin and not (is_kept or is_set):
        may_be_same = all(each.effect == "convert" for each in graph.behind(node) if each.time > origin.time)
        way = (
            (node.site, "it is computed here"),
            (origin.site if origin.effect == "leaf" else None, "from this leaf"),
        )
        if node.cut and node.cut.kind is CutKind.DETACH:
            yield fault("detached", read.site, ALWAYS, (node.site, "it is detached here"))
        elif not (may_be_same and origin.effect == "weight"):
            yield fault("non-leaf", read.site, SOMETIMES if may_be_same else ALWAYS, *way)


def _still_a_result(t: Training, read: GradRead, node: Node) -> Iterator[Fault]:
    """`requires_grad_()` does nothing to a tensor that has a graph already."""
    is_changed = any(each.how in ("retain", "detach") for each in t.history.every(Altered))
    if node.effect not in (*facts.SUMS, "scale", "compute") or is_changed or t.history.every(InputsAttached):
        return
    if any(map(t.requires_grad, t.certain.shared(node))):
        yield fault("non-leaf", read.site, ALWAYS, (node.site, "it is computed here"))


def _has_no_leaves(t: Training) -> bool:
    """Whether only layers' weights can have a `.grad`, under whatever name a tensor is changed."""
    is_set_by_hand = any(each.is_by_hand for each in t.history.every(Zeroed))
    return t.is_whole_program and bool(t.passes) and not (t.uses("makes-a-leaf") or is_set_by_hand)
